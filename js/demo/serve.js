// Serves the page, the package and the example model on the loopback interface.

import { readFile } from "node:fs/promises";
import { createServer } from "node:http";
import { fileURLToPath } from "node:url";

const SERVED_PATHS = /^\/(js\/(demo|src|dist)|examples\/denoise)\/\w+\.(?<extension>\w+)$/;
const MIME_TYPES = { html: "text/html", js: "text/javascript", wasm: "application/wasm" };

/** Listens on a free port, and returns the server and the page's address. */
export async function startServer() {
  const server = createServer(async ({ url }, response) => {
    const extension = SERVED_PATHS.exec(url)?.groups.extension;
    const file = extension && new URL(`../..${url}`, import.meta.url);
    const body = file && (await readFile(file).catch(() => undefined));
    const type = MIME_TYPES[extension] ?? "application/octet-stream";
    response.writeHead(body ? 200 : 404, { "content-type": type }).end(body);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  return { server, page: `http://127.0.0.1:${server.address().port}/js/demo/index.html` };
}

if (process.argv[1] === fileURLToPath(import.meta.url))
  console.log(`Open ${(await startServer()).page}`);
