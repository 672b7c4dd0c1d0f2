// The client's copy of the server state, and the edits that are not yet saved.
//
// An edit maps image ids to { label, expected }. The server applies a change only if the image still
// has the label `expected`, so an edit never overwrites a decision that this tab has not displayed.

import { formatCount } from "./dom.js";
import { editHistory, loadHistory } from "./history.js";

export const REJECT_LABEL = "(refuse)";
export const SKIP_LABEL = "(unlabelled)";

const BUSY_POLL_MS = 250;
const IDLE_POLL_MS = 1000;
const MAX_LISTED_IMAGES = 3;

export const state = {
  status: {},
  model: null,
  annotations: { labels: {}, classes: [], missing: new Set() },
  pending: [], // each is { changes, title, onRejected }, or { stack } for an undo or a redo
  actionError: null, // of a user action
  syncError: null, // of the connection or the annotation file; blocks edits until a poll succeeds
  onchange() {},
  onrevert() {}, // receives the ids that an undo or a redo changed
};

let classTitles = new Map();
let lastRequest = Promise.resolve();

class ConnectionError extends Error {}

// Returns the image's decision, or null.
export function getLabel(id) {
  const edit = state.pending.findLast(({ changes }) => changes?.[id]);
  return edit ? edit.changes[id].label : (state.annotations.labels[id] ?? null);
}

export const getLabels = (ids) => Object.fromEntries(ids.map((id) => [id, getLabel(id)]));
export const getClassTitle = (label) => classTitles.get(label) ?? label ?? "undecided";
export const getPredictionTitle = (label) =>
  label === REJECT_LABEL ? state.model.unknown : getClassTitle(label);
export const getImageUrl = (id) => `api/images/${id}`;
export const getImageName = (id) => state.annotations.names[id] ?? state.model.images[id]?.name ?? "not in this review";
export const isMissing = (id) => state.annotations.missing.has(id);

// Sends a GET or, with `body`, a POST. A Blob is sent as raw bytes, and anything else as JSON.
export async function fetchJson(path, body) {
  const isJson = body && !(body instanceof Blob);
  const options = body && {
    method: "POST",
    body: isJson ? JSON.stringify(body) : body,
    headers: isJson ? { "Content-Type": "application/json" } : {},
  };
  const throwConnectionError = () => {
    throw new ConnectionError("Cannot connect to utl review. Restart it, and this page will reconnect.");
  };
  const response = await fetch(`api/${path}`, options).catch(throwConnectionError);
  if (response.status === 503) throwConnectionError(); // the restarted server is still loading
  if (response.ok) return response.json().catch(throwConnectionError);
  const detail = (await response.json().catch(() => null))?.detail;
  const fallback = `The request failed with status ${response.status}. See the terminal.`;
  throw new Error(typeof detail === "string" ? detail : fallback);
}

export function showError(message) {
  state.actionError = message;
  state.onchange();
}

// Runs requests sequentially, so that a late response cannot overwrite a newer annotation.
function enqueueRequest(sendRequest) {
  lastRequest = lastRequest.then(sendRequest).catch((error) => showError(error.message));
  return lastRequest;
}

function enqueueEdit(edit) {
  state.pending.push(edit);
  state.actionError = null;
  enqueueRequest(sendPendingEdits);
}

// Saves `labels` ({ id: label or null }) over the `expected` labels, as one undoable step.
export function saveLabels(labels, expected, onRejected) {
  const ids = Object.keys(labels).filter((id) => labels[id] !== expected[id]);
  if (!ids.length) return;
  const changes = Object.fromEntries(ids.map((id) => [id, { label: labels[id], expected: expected[id] }]));
  enqueueEdit({ changes, onRejected });
}

// Applies the last entry of the stack "undo" or "redo", once the earlier edits are saved.
export function revertEdit(stack) {
  if (!state.syncError) enqueueEdit({ stack });
}

// An edit stays pending after a connection error, and the next successful poll resends it.
async function sendPendingEdits() {
  while (state.pending.length && !state.syncError) {
    const [edit] = state.pending;
    try {
      await sendEdit(edit);
      state.pending.shift();
    } catch (error) {
      if (error instanceof ConnectionError) {
        state.syncError = error.message;
      } else {
        state.pending.shift();
        state.actionError = `A decision was not saved. ${error.message}`;
        edit.onRejected?.();
      }
    }
    state.onchange();
  }
}

async function sendEdit({ stack, changes }) {
  const entry = stack ? editHistory[stack].at(-1) : { changes };
  if (!entry) return;
  const { inverse, conflicts, unavailable, ...annotations } = await fetchJson("decisions", entry.changes);
  setAnnotations(annotations);
  const ids = Object.keys(inverse);
  if (stack) editHistory[stack].pop();
  if (ids.length) {
    if (!stack) editHistory.redo.length = 0;
    const title = entry.title ?? formatEditTitle(ids);
    editHistory[stack === "undo" ? "redo" : "undo"].push({ title, changes: inverse });
    if (stack) state.onrevert(ids);
  }
  const formatConflict = (id) => `${getImageName(id)} is now ${getClassTitle(annotations.labels[id])}`;
  const messages = [
    formatIdList(conflicts, "another tab or program edited the list", formatConflict),
    formatIdList(unavailable, "of a missing file", getImageName),
  ];
  state.actionError = messages.filter(Boolean).join("\n") || state.actionError;
}

function formatEditTitle(ids) {
  const titles = new Set(ids.map((id) => getClassTitle(state.annotations.labels[id])));
  const subject = ids.length === 1 ? getImageName(ids[0]) : formatCount(ids.length, "image");
  return `${titles.size === 1 ? [...titles][0] : formatCount(titles.size, "label")}: ${subject}`;
}

function formatIdList(ids, cause, formatId) {
  if (!ids.length) return null;
  const items = ids.slice(0, MAX_LISTED_IMAGES).map(formatId).join(", ");
  const ending = ids.length > MAX_LISTED_IMAGES ? ", …" : ".";
  return `${formatCount(ids.length, "image")} not changed, because ${cause}: ${items}${ending}`;
}

function setAnnotations(annotations) {
  if (annotations.list_id !== state.annotations.list_id) {
    // The server was restarted with another list, to which this tab's edits do not apply.
    if (state.pending.length) state.actionError = "The list has changed, so the unsaved decisions were dropped.";
    state.pending.length = 0;
    loadHistory(annotations.list_id);
  }
  state.annotations = { ...annotations, missing: new Set(annotations.missing) };
}

// Sends a POST after the pending edits, and resolves to whether it succeeded.
export const submitCommand = (path, body = {}) =>
  enqueueRequest(async () => {
    if (state.syncError) return false;
    state.actionError = null;
    await fetchJson(path, body);
    await refreshState();
    return true;
  });

async function refreshState() {
  const takeSnapshot = () => JSON.stringify([state.status, state.syncError, state.annotations.version]);
  const previousSnapshot = takeSnapshot();
  try {
    const status = await fetchJson("status");
    if (status.model && status.model !== state.model?.version) {
      const [model, annotations] = await Promise.all([fetchJson("model"), fetchJson("decisions")]);
      const { images, ...fields } = model;
      state.model = { ...fields, images, version: status.model, suggestedNames: new Map() };
      classTitles = new Map([...model.classes, [REJECT_LABEL, "rejected"], [SKIP_LABEL, "skipped"]]);
      setAnnotations(annotations);
    } else if (status.model && status.list !== state.annotations.version) {
      setAnnotations(await fetchJson("decisions"));
    }
    state.status = status;
    state.syncError = null;
  } catch (error) {
    state.syncError = error.message;
  }
  if (takeSnapshot() !== previousSnapshot) state.onchange();
  if (state.status.model) await sendPendingEdits();
}

export const requestRefresh = () => enqueueRequest(refreshState);

// Polls for the progress of jobs, and for changes by other tabs, editors and file managers.
export async function pollServer() {
  await requestRefresh();
  setTimeout(pollServer, state.status.busy ? BUSY_POLL_MS : IDLE_POLL_MS);
}
