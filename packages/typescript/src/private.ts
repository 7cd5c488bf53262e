/** A private gateway subprocess. It exits when its standard input closes, so it cannot outlive this program. */

import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { mkdtemp, readFile, rm, writeFile } from "node:fs/promises";
import type { Socket } from "node:net";
import { tmpdir } from "node:os";
import { basename, delimiter, dirname, join } from "node:path";
import { createInterface } from "node:readline";

import { GatewayError } from "./errors.js";
import { type Connection, TIMEOUT_MS } from "./http.js";
import { type Caps, formatDollars, type Plan } from "./values.js";

/** Longer than the three seconds for which the gateway waits for calls in flight. */
const SHUTDOWN_TIMEOUT_MS = 5_000;

export interface PrivateGateway extends Connection {
  readonly id: string;
  hasExited(): boolean;
  close(): Promise<void>;
}

/** Returns `SPENDSTOP_BIN` if it is set, else the binary bundled in the package, else the one on `PATH`. */
export function findBinary(): string {
  const bundledDirectory = join(import.meta.dirname, "../bin");
  const directories = [bundledDirectory, ...(process.env.PATH ?? "").split(delimiter).filter(Boolean)];
  const binaryPath =
    process.env.SPENDSTOP_BIN || directories.map((directory) => join(directory, "spendstop")).find(existsSync);
  if (!binaryPath) throw new GatewayError("`spendstop` binary not found: put it on PATH or set SPENDSTOP_BIN");
  return binaryPath;
}

export async function startPrivateGateway(caps: Caps, config?: string, plans: Record<string, Plan> = {}) {
  if (Object.keys(plans).length === 0) return spawnGateway(caps, config);
  config ||= process.env.SPENDSTOP_CONFIG || ["spendstop.toml"].find(existsSync);
  const tempDirectory = await mkdtemp(join(tmpdir(), "spendstop-"));
  // The copy goes in the directory of `config`, because relative paths in the settings resolve from there.
  // It is needed only until the gateway has started.
  const settingsCopyPath = join(config ? dirname(config) : tempDirectory, `.${basename(tempDirectory)}.toml`);
  try {
    let tables = "";
    for (const [index, [name, plan]] of Object.entries(plans).entries()) {
      tables += await buildPlanTable(name, plan, join(tempDirectory, `${index}.json`));
    }
    try {
      await writeFile(settingsCopyPath, (config ? await readFile(config, "utf8") : "") + tables, {
        flag: "wx",
        mode: 0o600,
      });
    } catch (cause) {
      throw new GatewayError(`cannot copy ${config} within its directory to add \`plans\`: ${cause}`, { cause });
    }
    return await spawnGateway(caps, settingsCopyPath);
  } finally {
    await Promise.allSettled([rm(settingsCopyPath), rm(tempDirectory, { recursive: true })]);
  }
}

async function buildPlanTable(
  name: string,
  { schema, replans, itemCost, items }: Plan,
  schemaPath: string,
): Promise<string> {
  if (!schema) throw new TypeError(`the plan "${name}" needs a \`schema\``);
  const jsonSchema =
    "toJSONSchema" in schema && typeof schema.toJSONSchema === "function" ? schema.toJSONSchema() : schema;
  // Any other object would serialize to a schema that accepts every value.
  if (
    ![Object.prototype, null].includes(Object.getPrototypeOf(jsonSchema)) ||
    Object.keys(jsonSchema).includes("~standard")
  ) {
    throw new TypeError(`the schema of the plan "${name}" is not a JSON Schema, and has no toJSONSchema()`);
  }
  await writeFile(schemaPath, JSON.stringify(jsonSchema));
  const settings = {
    schema: schemaPath,
    replans,
    item_cost: itemCost === undefined ? undefined : formatDollars(itemCost),
    items,
  };
  const definedSettings = Object.entries(settings).filter(([, value]) => value !== undefined);
  return `\n[plans.${JSON.stringify(name)}]\n${definedSettings.map(([key, value]) => `${key} = ${JSON.stringify(value)}\n`).join("")}`;
}

async function spawnGateway(caps: Caps, config: string | undefined): Promise<PrivateGateway> {
  const flags = Object.entries(config ? { ...caps, config } : caps).map(([name, value]) => `--${name}=${value}`);
  const child = spawn(findBinary(), ["run", "--attach", "--quiet", ...flags]);
  let startupOutput = "";
  const collectOutput = (text: unknown) => (startupOutput += String(text));
  child.on("error", collectOutput).stderr.setEncoding("utf8").on("data", collectOutput);
  const exitPromise = new Promise<void>((resolve) => child.once("close", () => resolve()));
  const handles = [child, ...(child.stdio.filter(Boolean) as Socket[])];
  const close = async () => {
    handles.forEach((handle) => handle.ref());
    const watchdog = setTimeout(() => child.kill("SIGKILL"), SHUTDOWN_TIMEOUT_MS);
    child.stdin.destroy();
    await exitPromise;
    clearTimeout(watchdog);
  };

  const watchdog = setTimeout(() => child.kill("SIGKILL"), TIMEOUT_MS);
  const firstLine = new Promise<string>((resolve) => createInterface(child.stdout).once("line", resolve));
  const line = await Promise.race([firstLine, exitPromise]);
  clearTimeout(watchdog);
  if (!line?.startsWith("{")) {
    await close();
    const reason = startupOutput.trim() || `it exited with status ${child.exitCode ?? child.signalCode}`;
    throw new GatewayError(`the private gateway did not start: ${reason}`);
  }
  process.stderr.write(startupOutput);
  child.stderr.off("data", collectOutput).on("data", (text: string) => process.stderr.write(text));
  // A run that is never closed must not keep the program alive.
  handles.forEach((handle) => handle.unref());
  const { id, url, key } = JSON.parse(line) as PrivateGateway;
  return { id, url, key, close, hasExited: () => child.exitCode !== null || child.signalCode !== null };
}
