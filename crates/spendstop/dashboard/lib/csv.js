// CSV export, escaped against formula injection: clients choose their user and run names, which may be formulas.

import { h } from "./dom.js";

// Matches wherever a cell can begin, because some spreadsheets split at a semicolon or a tab even within quotes.
const FORMULA_START_PATTERN = /(^|[;\t\r\n])(?=[\s"]*[=+\-@＝＋－＠])/g;
const BYTE_ORDER_MARK = "\ufeff";

const escapeCell = (value) =>
  `"${String(value ?? "")
    .replace(FORMULA_START_PATTERN, "$1'")
    .replaceAll('"', '""')}"`;

export function downloadCsv(name, columns, rows) {
  const lines = [columns, ...rows.map((row) => columns.map((column) => row[column]))];
  const text = lines.map((line) => `${line.map(escapeCell).join(",")}\r\n`).join("");
  const href = URL.createObjectURL(new Blob([BYTE_ORDER_MARK, text], { type: "text/csv" }));
  h("a", { href, download: `spendstop-${name}.csv` }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
