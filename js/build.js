// Builds the WebAssembly module into `dist`. Arguments go to Cargo.

import { execFileSync } from "node:child_process";
import { mkdirSync, readFileSync, writeFileSync } from "node:fs";
import { fileURLToPath } from "node:url";

const command = [
  "rustc --locked -p pulsenn-wasm --profile wasm --target wasm32-unknown-unknown",
  ...process.argv.slice(2),
  "--message-format=json-render-diagnostics -- -Cstrip=none",
];
const messages = execFileSync("cargo", command.join(" ").split(" "), {
  cwd: new URL("..", import.meta.url),
  stdio: ["ignore", "pipe", "inherit"],
  encoding: "utf8",
});
const files = messages
  .trim()
  .split("\n")
  .flatMap((line) => JSON.parse(line).filenames ?? []);
mkdirSync(new URL("dist", import.meta.url), { recursive: true });

const features = "simd bulk-memory sign-ext nontrapping-float-to-int multivalue reference-types"
  .split(" ")
  .map((feature) => `--enable-${feature}`);
const runBinaryen = (tool, ...args) =>
  execFileSync(tool, [...features, ...args], { stdio: "inherit" });

// A panic prints nothing on this target, and ends in a trap. Trapping at once lets the optimizer
// remove the arguments of every call. The digits are the name lengths of Rust's symbol mangling.
const panicNames = "4core9panicking|16slice_index_fail|13(?:unwrap|expect)_failed";
const panicFunction = new RegExp(`^( \\(func \\$\\S*(?:${panicNames}).*\\n)(?:  .*\\n)*`, "gm");
const modulePath = files.find((file) => file.endsWith(".wasm"));
const textPath = `${modulePath}.wat`;
runBinaryen("wasm-dis", modulePath, "-o", textPath);
writeFileSync(
  textPath,
  readFileSync(textPath, "utf8").replace(panicFunction, "$1  (unreachable)\n"),
);

runBinaryen(
  "wasm-opt",
  // The lowest addresses are the far end of the stack.
  ..."--low-memory-unused --zero-filled-memory --strip-debug --strip-producers".split(" "),
  ..."-Oz --gufa --flatten --rereloop -Oz -Oz --reorder-functions".split(" "),
  textPath,
  "-o",
  fileURLToPath(new URL("dist/pulsenn.wasm", import.meta.url)),
);
