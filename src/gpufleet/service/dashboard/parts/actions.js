// Changes that the reader asks for. Each is confirmed first, and the service decides whether it is allowed.

import { ask } from "../api.js";
import { byId, element, say } from "../dom.js";

const SHOWN_FOR = 6000;
let doneTimer = null;

export function cancelButton(job, me) {
  const allowed = !me.read_only && job.managed && (me.admin || (job.submitted && job.user === me.user));
  const action = {
    question: `Cancel job ${job.id}${job.name && ` (${job.name})`}?`,
    consequence: "It ends for good, and work that it has not saved is lost.",
    verb: "Cancel the job",
    call: () => ask(`jobs/${encodeURIComponent(job.id)}`, {}, { method: "DELETE" }),
    done: `Job ${job.id} is being cancelled.`,
  };
  return allowed && job.end_time === null && element("button", { class: "danger", onclick: () => confirm(action) }, "Cancel job");
}

export const mayDrain = (me) => me.admin && !me.read_only;

export function drainButton(node) {
  const undo = node.closed === "drained";
  const verb = undo ? "Resume" : "Drain";
  const action = {
    question: `${verb} ${node.name} of ${node.cluster}?`,
    consequence: undo
      ? "It takes new jobs again."
      : "It takes no new jobs. Checkpointable jobs on it are stopped and placed again, and the others finish.",
    verb: `${verb} the node`,
    call: () => ask("drain", {}, { method: "POST", body: { cluster: node.cluster, node: node.name, undo } }),
    done: `${node.name} is ${undo ? "resumed" : "drained"}.`,
  };
  return element("button", { "aria-label": `${verb} ${node.name}`, onclick: () => confirm(action) }, verb);
}

function confirm({ question, consequence, verb, call, done }) {
  for (const [id, text] of Object.entries({ question, consequence, proceed: verb, refusal: "" })) say(id, text);
  let isSent = false;
  byId("proceed").onclick = async () => {
    if (isSent) return;
    isSent = true;
    try {
      await call();
      byId("confirm").close();
      announce(done);
    } catch (error) {
      say("refusal", error.status ? error.message : "The service did not answer, so this may or may not have been done.");
      isSent = false;
    }
    dispatchEvent(new Event("gpufleet:changed"));
  };
  byId("confirm").showModal();
}

export function announce(text) {
  byId("done").textContent = text;
  clearTimeout(doneTimer);
  doneTimer = setTimeout(() => byId("done").replaceChildren(), SHOWN_FOR);
}
