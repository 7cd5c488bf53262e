// Sends a prompt and a weather tool through the Vercel AI SDK, and prints the final text. The argument is a JSON job.
import { createAnthropic } from "@ai-sdk/anthropic";
import { createGoogleGenerativeAI } from "@ai-sdk/google";
import { createOpenAI } from "@ai-sdk/openai";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const { vendor, baseURL, apiKey, model, prompt, stream } = JSON.parse(process.argv[2]);
const providers = {
  openai: createOpenAI,
  openaiChat: (settings) => createOpenAI(settings).chat,
  anthropic: createAnthropic,
  google: createGoogleGenerativeAI,
};
const weather = tool({
  description: "Returns the weather in a city.",
  inputSchema: z.object({ city: z.string() }),
  execute: ({ city }) => `sleet in ${city}`,
});
const options = {
  model: providers[vendor]({ baseURL, apiKey })(model),
  prompt,
  tools: { weather },
  stopWhen: stepCountIs(3),
};

// `streamText` reports errors to this callback instead of throwing.
function onError({ error }) {
  console.error(error);
  process.exitCode = 1;
}

const result = stream ? streamText({ ...options, onError }) : await generateText(options);
process.stdout.write(await result.text);
