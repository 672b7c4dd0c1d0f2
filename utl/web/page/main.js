// Renders the page from the state, and maps keys and buttons to actions.

import { DECISION_KEYS, getDisplayedLabel } from "./decisions.js";
import { renderImageDetails, renderSelectionDetails } from "./details.js";
import { $, createElement, formatCount, formatNumber, setChildren } from "./dom.js";
import * as grid from "./grid.js";
import { renderBanners, renderHeader, renderNotes } from "./header.js";
import * as store from "./store.js";
import { renderThreshold } from "./threshold.js";
import { countImages, findNextQueue, getCurrentView, openView, VIEWS } from "./views.js";

const CLICK_DELAY_MS = 100; // a touch fires its click event shortly after pointerup
const DOUBLE_CLICK_MS = 350; // for browsers that do not count the taps in `event.detail`
const DOUBLE_CLICK_PIXELS = 24;
// After a click on one of these, another image or control may be under the pointer.
const SINGLE_CLICK_SELECTOR = "aside button, .heading button, #banners button, #choices li, #refit, #save";

const { state } = store;
const links = Object.entries(VIEWS).map(([name, { title }]) =>
  createElement("a", { href: `#${name}` }, createElement("span", {}, title), createElement("small")),
);
const isLoading = () => document.body.matches(".loading");

let upload = null; // the prediction for the last uploaded image, with the model that made it
let renderedView, isPointerDown, guardedClick;

function renderPage() {
  if (isPointerDown) return; // replacing a button between pointerdown and click would drop the click
  renderBanners();
  document.body.classList.toggle("loading", !state.model || !state.status.model);
  if (isLoading()) return renderProgress();

  if (!getCurrentView()) history.replaceState(null, "", `#${findNextQueue() ?? "decided"}`);
  const view = getCurrentView();
  renderHeader();
  renderNotes();
  renderNavigation(view);
  for (const name of ["threshold", "try"]) $(`#${name}`).hidden = view !== name;
  if (view === "threshold") renderThreshold();
  renderReport(view === "changed");
  grid.renderGrid(view, handleKey);
  renderSidePanel(view);
}

function renderProgress() {
  const { busy, done, total } = state.status;
  $("#loading h2").textContent = busy ?? "Starting";
  $("#loading p").textContent = total ? `${formatNumber(done)} of ${formatNumber(total)}. Features are cached.` : "";
  if (total) $("#loading progress").value = done / total;
  else $("#loading progress").removeAttribute("value");
}

function renderNavigation(view) {
  $("#title").textContent = VIEWS[view].title;
  $("#hint").textContent = VIEWS[view].hint;
  for (const link of links) {
    const name = link.hash.slice(1);
    link.ariaCurrent = name === view ? "page" : null;
    link.lastChild.textContent = countImages(name)?.toLocaleString("en");
    if (name === view && view !== renderedView) link.scrollIntoView({ block: "nearest", inline: "center" });
  }
  renderedView = view;
}

function renderReport(isVisible) {
  const { busy } = state.status;
  const { report } = state.model;
  const createParagraph = (text) => createElement("p", {}, text);
  let content;
  if (busy) content = [createElement("h3", {}, `${busy}. You can continue reviewing.`), createElement("progress")];
  else if (!report) content = createParagraph("Refit, or save a threshold, to create a new model.");
  else content = [createElement("h3", {}, `Saved ${report.saved}`), report.notes.map(createParagraph)];
  setChildren($("#report"), content).hidden = !isVisible;
  $("#grid").hidden = isVisible && Boolean(busy || !report);
}

function renderSidePanel(view) {
  const currentUpload = view === "try" && upload?.model === state.model ? upload : null;
  const ids = $("#grid").hidden ? [] : grid.getTargetIds();
  $("aside").hidden = !currentUpload && !ids.length;
  $("#actions").hidden = !ids.length;
  if (currentUpload) renderImageDetails(currentUpload, null);
  if (!ids.length) return;
  if (ids.length > 1) renderSelectionDetails(ids, handleKey);
  else renderImageDetails(state.model.images[ids[0]], ids[0], handleKey);

  const labels = new Set(ids.map(getDisplayedLabel));
  const isDecided = ids.some(store.getLabel);
  const getTitle = isDecided ? store.getClassTitle : store.getPredictionTitle;
  $("#confirmed-label").textContent = labels.size > 1 ? "as displayed" : `as ${getTitle([...labels][0])}`;
  $("[data-key=delete]").hidden = !isDecided;
  for (const button of document.querySelectorAll("aside button")) button.disabled = Boolean(state.syncError);
  const clearButton = createElement("button", { onclick: () => handleKey("escape") }, "Deselect");
  setChildren($("#target"), grid.selection.size > 0 && [`${formatCount(ids.length, "image")} selected`, clearButton]);
}

const COMMAND_KEYS = {
  " ": () => grid.toggleSelection(),
  a: grid.selectGroup,
  escape: () => grid.selection.clear(),
  u: () => store.revertEdit("undo"),
  y: () => store.revertEdit("redo"),
  "[": () => cycleView(-1),
  "]": () => cycleView(1),
  "?": () => $("#keys").showModal(),
};

function cycleView(step) {
  const names = Object.keys(VIEWS);
  openView(names.at((names.indexOf(getCurrentView()) + step) % names.length));
  const initialFocus = { threshold: $("#slider"), try: $("#try input") };
  initialFocus[getCurrentView()]?.focus();
}

function handleKey(key) {
  if (key in DECISION_KEYS) {
    if (!state.syncError && !$("aside").hidden && !$("#actions").hidden) DECISION_KEYS[key](grid.getTargetIds());
  } else {
    COMMAND_KEYS[key]?.();
    renderPage();
  }
}

async function predictUpload(file) {
  if (!file || isLoading()) return;
  const { model } = state;
  upload = null;
  state.actionError = null;
  openView("try");
  $("#try").ariaBusy = true;
  try {
    upload = { ...(await store.fetchJson("try", file)), name: file.name, model };
  } catch (error) {
    state.actionError = `${file.name}: ${error.message}`;
  }
  $("#try").ariaBusy = false;
  renderPage();
}

function translateKey(event, isHistoryShortcut) {
  const key = event.key.toLowerCase();
  if (isHistoryShortcut) return key === "z" && !event.shiftKey ? "u" : "y";
  return key === "backspace" ? "delete" : key; // a Mac's delete key reports Backspace
}

// Stops the second click of a double click, which would decide an image that the user has not seen.
function suppressRepeatedClick(event) {
  const { detail, timeStamp, clientX, clientY } = event;
  if (!detail) return; // the keyboard activated the button
  const isRepeat =
    guardedClick &&
    (detail > 1 || timeStamp - guardedClick.timeStamp < DOUBLE_CLICK_MS) &&
    Math.hypot(clientX - guardedClick.clientX, clientY - guardedClick.clientY) < DOUBLE_CLICK_PIXELS;
  // The count in `detail` keeps rising during a fast series of clicks, of which every other counts.
  guardedClick = !isRepeat && event.target.closest(SINGLE_CLICK_SELECTOR) ? event : null;
  if (isRepeat) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", suppressRepeatedClick, { capture: true });
document.onkeydown = (event) => {
  if (isLoading() || $("dialog[open]") || isPointerDown) return;
  // Some layouts type [ and ] with AltGr, which also sets ctrlKey or altKey.
  const isBrowserShortcut = (event.ctrlKey || event.metaKey || event.altKey) && !"[]".includes(event.key);
  const isHistoryShortcut = (event.ctrlKey || event.metaKey) && ["z", "y"].includes(event.key.toLowerCase());
  if (event.target.matches("input[type=number]") || (isBrowserShortcut && !isHistoryShortcut)) return;
  const key = translateKey(event, isHistoryShortcut);
  if (key === " " && event.target.matches("button, input, summary")) return;
  if (key.startsWith("arrow") && grid.cursor) {
    event.preventDefault();
    grid.moveCursor(event.key, event.shiftKey);
  } else if (key in COMMAND_KEYS || key in DECISION_KEYS) {
    event.preventDefault();
    if (!event.repeat) handleKey(key); // auto-repeat would label images that the user has not seen
  }
};

for (const button of document.querySelectorAll("[data-key]")) {
  button.onclick = () => handleKey(button.dataset.key);
}
$("#refit").onclick = async () => (await store.submitCommand("refit")) && openView("changed");
$("#try input").onchange = ({ target }) => predictUpload(target.files[0]).then(() => (target.value = ""));
document.onpaste = (event) => predictUpload(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  const entry = event.dataTransfer.items[0]?.webkitGetAsEntry();
  if (entry?.isDirectory) {
    store.showError(`${entry.name} is a directory. Drop one image, or pass the directory to utl review.`);
  } else {
    predictUpload(event.dataTransfer.files[0]);
  }
};
document.onpointerdown = ({ button }) => (isPointerDown = button === 0);
document.onpointerup = document.onpointercancel = document.oncontextmenu = window.onblur = () => {
  isPointerDown = false;
  setTimeout(renderPage, CLICK_DELAY_MS);
};
window.onresize = () => $("nav [aria-current]")?.scrollIntoView({ block: "nearest", inline: "center" });
window.onbeforeunload = (event) => {
  if (state.pending.length) event.preventDefault();
};
window.onfocus = store.requestRefresh;
state.onrevert = (ids) => grid.setCursor(ids[0]);
window.onhashchange = state.onchange = renderPage;

setChildren($("#links"), links);
store.pollServer();
