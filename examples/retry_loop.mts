// A step that retries forever, until its run's `steps` cap stops it.
import { join } from "node:path";

import OpenAI from "openai";
import * as spendstop from "spendstop";

const config = join(import.meta.dirname, "offline.toml");

await using run = await spendstop.run({ budget: 0.05, config });

try {
  await run.child({ steps: 6 }, async (childRun) => {
    const client = new OpenAI(childRun.openai);
    for (let attempt = 1; ; attempt++) {
      const content = `Say: Sorry, attempt ${attempt} is not JSON.`;
      const response = await client.chat.completions.create({
        model: "simulated",
        messages: [{ role: "user", content }],
      });
      if (response.choices[0]?.message.content?.startsWith("{")) return;
    }
  });
} catch (error) {
  if (!(error instanceof spendstop.Stopped)) throw error;
  const { spent, steps } = await run.state();
  console.log(`${error.name}: $${spent} spent in ${steps} calls`);
}
