import Anthropic from "@anthropic-ai/sdk";

export { APIError } from "@anthropic-ai/sdk";

const CITY_SCHEMA = { type: "object", properties: { city: { type: "string" } }, required: ["city"] };

export class Driver {
  constructor(baseURL, apiKey, model) {
    this.client = new Anthropic({ baseURL, apiKey });
    this.model = model;
  }

  async send_prompt(mode, prompt, maxOutputTokens) {
    const [turn] = await this.#sendTurn(mode, [{ role: "user", content: prompt }], { max_tokens: maxOutputTokens });
    return turn;
  }

  async use_tool(mode, prompt, toolResult) {
    const options = { max_tokens: 100, tools: [{ name: "weather", input_schema: CITY_SCHEMA }] };
    const messages = [{ role: "user", content: prompt }];
    const [firstTurn, content] = await this.#sendTurn(mode, messages, options);
    const [call] = content;
    messages.push(
      { role: "assistant", content },
      { role: "user", content: [{ type: "tool_result", tool_use_id: call.id, content: toolResult }] },
    );
    const [secondTurn] = await this.#sendTurn(mode, messages, options);
    return { name: call.name, arguments: call.input, turns: [firstTurn, secondTurn] };
  }

  async list_models() {
    const modelIds = [];
    for await (const model of this.client.models.list()) modelIds.push(model.id);
    return { listed_ids: modelIds, retrieved_id: (await this.client.models.retrieve(this.model)).id };
  }

  async count_tokens(prompt) {
    const messages = [{ role: "user", content: prompt }];
    return (await this.client.messages.countTokens({ model: this.model, messages })).input_tokens;
  }

  async #sendTurn(mode, messages, options) {
    const api = this.client.messages;
    const request = { model: this.model, messages, ...options };
    if (mode === "events") {
      const turn = { text: "" };
      for await (const event of await api.create({ ...request, stream: true })) {
        if (event.type === "content_block_delta") turn.text += event.delta.text;
        if (event.type === "message_delta") turn.stop = event.delta.stop_reason;
      }
      return [turn];
    }
    const response = mode === "buffered" ? api.create(request) : api.stream(request).finalMessage();
    const { content, stop_reason: stop } = await response;
    return [{ text: content.map((block) => block.text ?? "").join(""), stop }, content];
  }
}
