import OpenAI from "openai";

export { APIError } from "openai";

const CITY_SCHEMA = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };

export class Driver {
  constructor(baseURL, apiKey, model) {
    this.client = new OpenAI({ baseURL, apiKey });
    this.model = model;
  }

  async send_prompt(mode, prompt, maxOutputTokens) {
    const messages = [{ role: "user", content: prompt }];
    const [turn] = await this.#sendTurn(mode, messages, { max_completion_tokens: maxOutputTokens });
    return turn;
  }

  async use_tool(mode, prompt, toolResult) {
    const tools = [{ type: "function", function: { name: "weather", parameters: CITY_SCHEMA } }];
    const messages = [{ role: "user", content: prompt }];
    const [firstTurn, message] = await this.#sendTurn(mode, messages, { tools });
    const [call] = message.tool_calls;
    messages.push(message, { role: "tool", tool_call_id: call.id, content: toolResult });
    const [secondTurn] = await this.#sendTurn(mode, messages, { tools });
    const turns = [firstTurn, secondTurn];
    return { name: call.function.name, arguments: JSON.parse(call.function.arguments), turns };
  }

  async list_models() {
    const modelIds = [];
    for await (const model of this.client.models.list()) modelIds.push(model.id);
    return { listed_ids: modelIds, retrieved_id: (await this.client.models.retrieve(this.model)).id };
  }

  async #sendTurn(mode, messages, options) {
    const { completions } = this.client.chat;
    const request = { model: this.model, messages, ...options };
    if (mode === "events") {
      const turn = { text: "" };
      for await (const { choices } of await completions.create({ ...request, stream: true })) {
        turn.text += choices[0].delta.content ?? "";
        turn.stop = choices[0].finish_reason;
      }
      return [turn];
    }
    const response =
      mode === "buffered" ? completions.create(request) : completions.stream(request).finalChatCompletion();
    const [{ message, finish_reason: stop }] = (await response).choices;
    return [{ text: message.content ?? "", stop }, message];
  }
}
