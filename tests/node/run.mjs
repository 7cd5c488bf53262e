// Runs one driver method. It reads the job as JSON from standard input, and writes the outcome to standard output.
import { json } from "node:stream/consumers";

const { vendor, connection, method, args } = await json(process.stdin);
const { Driver, APIError } = await import(`./${vendor}.mjs`);

try {
  console.log(JSON.stringify({ result: await new Driver(...connection)[method](...args) }));
} catch (error) {
  if (!(error instanceof APIError)) throw error;
  console.log(JSON.stringify({ error: { message: error.message, status: error.status } }));
}
