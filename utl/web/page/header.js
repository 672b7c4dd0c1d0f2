// The header and the banners: whether the list and the model are up to date, and what went wrong.

import { $, createElement, formatCount, setChildren } from "./dom.js";
import { editHistory } from "./history.js";
import { getLabels, saveLabels, showError, state, submitCommand } from "./store.js";

let dismissedJob, renderedNotes;

export function renderHeader() {
  const { model, status, annotations, pending, syncError } = state;
  const savedText = `${formatCount(annotations.count, "decision")} in ${model.list}`;
  const pendingText = syncError ? `${formatCount(pending.length, "edit")} not saved yet` : "Saving…";
  $("#file").textContent = model.file;
  $("#saved").textContent = pending.length ? pendingText : savedText;
  $("#unapplied").textContent = formatUnappliedCounts(annotations.unapplied);
  for (const stack of ["undo", "redo"]) {
    const entry = editHistory[stack].at(-1);
    $(`#${stack}`).disabled = Boolean(syncError) || !entry;
    $(`#${stack}`).title = $(`#${stack} span`).textContent = entry?.title ?? "";
  }
  $("#refit").disabled = Boolean(status.busy || syncError);
  $("#refit").textContent = status.busy ? `${status.busy}…` : "Refit";
}

function formatUnappliedCounts({ added, removed }) {
  const formatSubject = (count, noun) => `${formatCount(count, noun)} ${count === 1 ? "is" : "are"}`;
  const parts = [
    added > 0 && `${formatSubject(added, "decision")} not in this model`,
    removed > 0 && `${formatSubject(removed, "withdrawn decision")} still in this model`,
  ];
  return parts.filter(Boolean).join("; ");
}

export function renderBanners() {
  const { syncError, actionError, status, annotations, model } = state;
  const lostCount = Object.keys(annotations.lost ?? {}).length;
  renderBanner("#offline", syncError && `Decisions are paused. ${syncError}`);
  renderBanner("#error", actionError);
  renderBanner("#failure", status.error && status.job !== dismissedJob && `No model was saved. ${status.error}`);
  renderBanner(
    "#lost",
    lostCount > 0 && !syncError && `Another program saved ${model.list} without ${formatCount(lostCount, "decision")} made here.`,
  );
}

function renderBanner(selector, text) {
  $(selector).hidden = !text;
  $(`${selector} p`).textContent = text || "";
}

export function renderNotes() {
  const notes = [...state.annotations.warnings, ...state.model.notes];
  if (notes.join() !== renderedNotes) setChildren($("#notes"), notes.map(createNote));
  renderedNotes = notes.join();
}

// A multi-line note is collapsed to its first line.
function createNote(text) {
  const [firstLine, ...otherLines] = text.split("\n");
  if (!otherLines.length) return createElement("p.note", {}, firstLine);
  return createElement("details.note", {}, createElement("summary", {}, firstLine), otherLines.join("\n"));
}

$("#error button").onclick = () => showError(null);
$("#failure button").onclick = () => {
  dismissedJob = state.status.job;
  renderBanners();
};
$("#restore").onclick = () => {
  const { lost } = state.annotations;
  saveLabels(lost, getLabels(Object.keys(lost)));
  state.onchange();
};
$("#discard").onclick = () => submitCommand("lost/discard", Object.keys(state.annotations.lost));
