// The page in headless Chromium. CHROMIUM names the browser, and SCREENSHOT a file to save.

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { load } from "pulsenn";
import puppeteer from "puppeteer-core";

import { startServer } from "../demo/serve.js";

test("the page denoises the clip in an AudioWorklet and draws both spectrograms", async (t) => {
  const { server, page: address } = await startServer();
  t.after(() => server.close());
  const browser = await puppeteer.launch({
    executablePath: process.env.CHROMIUM ?? "/usr/bin/chromium",
    // Chromium's sandbox does not start as root, which is what containers run as.
    args: process.getuid?.() === 0 ? ["--no-sandbox"] : [],
    pipe: true,
    timeout: 120_000,
  });
  t.after(() => browser.close());
  const [page, errors] = [await browser.newPage(), []];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => errors.push(error));
  await page.setViewport({ width: 900, height: 760 });
  await page.goto(address);
  await page.evaluate(() => {
    window.recorded = { noisy: [], clean: [] };
    addEventListener("block", ({ detail }) => {
      for (const port in recorded) recorded[port].push(...(detail[port] ?? []));
    });
  });
  await page.click("#clip");
  const status = await page.waitForFunction(
    () => /^(Finished|Failed).*/.exec(document.getElementById("status").textContent)?.[0],
  );
  if (process.env.SCREENSHOT) await page.screenshot({ path: process.env.SCREENSHOT });
  assert.deepEqual([await status.jsonValue(), errors], ["Finished.", []]);

  const { noisy, clean } = await page.evaluate(() => recorded);
  const model = await load(
    readFileSync(new URL("../../examples/denoise/model.onnx", import.meta.url)),
  );
  const whole = model.run({ noisy: { data: Float32Array.from(noisy), shape: [1, noisy.length] } });
  assert.ok(noisy.length >= 52608, "the whole clip was played");
  assert.equal(clean.length, whole.clean.data.length);
  assert.ok(whole.clean.data.every((sample, index) => Math.abs(sample - clean[index]) < 1e-5));

  const [before, after] = await page.$$eval("canvas", (canvases) =>
    canvases.map((canvas) => {
      const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
      return data.reduce((sum, value, index) => sum + (index % 4 < 3 ? value : 0), 0) / data.length;
    }),
  );
  assert.ok(after > 1 && after < 0.8 * before, `a brightness of ${before}, and then of ${after}`);
});
