// A job's output as it grows. Text is only ever added to the page, so the reader's place and selection stay.

import { request } from "../api.js";
import { byId, element } from "../dom.js";
import { number } from "../wording.js";
import { announce } from "./actions.js";
import { note } from "./layout.js";

const TAIL = 2 ** 16; // the most bytes that one refresh reads
const KEPT = 2 ** 19; // characters

export class Log {
  #offset = 0;
  #decoder = new TextDecoder();
  #unshown = "";
  #lastLine = ""; // which has not ended yet
  #refusal = null; // the cluster that keeps the output itself, and what the service said of it
  #isComplete = false;

  constructor(job) {
    this.job = job;
    this.path = `logs/${encodeURIComponent(job)}`;
  }

  async read(cluster, signal) {
    if (this.#isComplete || this.#refusal?.cluster === cluster) return;
    try {
      const { bytes, next, ended } = await piece(this.path, { offset: this.#offset, tail: TAIL }, signal);
      if (signal.aborted) return;
      const skipped = next - bytes.byteLength - this.#offset;
      if (skipped > 0) this.#unshown += `${this.#offset ? "\n" : ""}[${number(skipped)} bytes are left out here. The download has them.]\n`;
      this.#unshown += this.#decoder.decode(bytes, { stream: true });
      [this.#offset, this.#refusal, this.#isComplete] = [next, null, ended && !bytes.byteLength];
    } catch (error) {
      if (error.status !== 400) throw error;
      this.#refusal = { cluster, message: error.message };
    }
  }

  content() {
    if (this.#refusal) return note(this.#refusal.message);
    if (!this.#offset) return element("p", { class: "empty" }, "There is no output.");
    return [
      element("pre", { id: "log", tabindex: 0, role: "region", "aria-label": "The job's output", "data-keep": true }),
      element("p", {}, element("button", { onclick: () => this.#download().catch((error) => announce(`The download failed: ${error.message}`)) }, "Download")),
    ];
  }

  /** It follows the end, unless the reader has scrolled up. */
  show() {
    const box = byId("log");
    if (!box || !this.#unshown) return;
    const follows = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
    const lines = (this.#lastLine + this.#unshown).split("\n");
    [this.#lastLine, this.#unshown] = [lines.pop().slice(-TAIL), ""];
    if (!box.lastChild) box.append("");
    if (lines.length) box.lastChild.before(lines.map((line) => `${asOnATerminal(line)}\n`).join(""));
    box.lastChild.data = asOnATerminal(this.#lastLine);
    while (box.textContent.length > KEPT) box.firstChild.remove();
    if (follows) box.scrollTop = box.scrollHeight;
  }

  async #download() {
    const pieces = [];
    for (let offset = 0; offset < this.#offset; ) {
      const { bytes, next } = await piece(this.path, { offset });
      if (!bytes.byteLength) break;
      pieces.push(bytes);
      offset = next;
    }
    const href = URL.createObjectURL(new Blob(pieces, { type: "application/octet-stream" }));
    element("a", { href, download: `job-${this.job}.log` }).click();
    URL.revokeObjectURL(href);
  }
}

async function piece(path, query, signal) {
  const response = await request(path, query, { signal });
  const { headers } = response;
  return { bytes: await response.arrayBuffer(), next: Number(headers.get("Gpufleet-Offset")), ended: headers.get("Gpufleet-Ended") === "true" };
}

/** Without colour codes, and with only the last state of a progress bar. */
const asOnATerminal = (line) => line.replace(/\x1b\[[\d;?]*[A-Za-z]/g, "").split("\r").findLast(Boolean) ?? "";
