// The dialog for selecting or creating a class.

import { $, createElement, setChildren } from "./dom.js";
import { REJECT_LABEL, state } from "./store.js";

const MAX_OPTIONS = 100;
const dialog = $("#picker");
const input = $("#picker input");
const normalizeName = (text) => text.trim().toLowerCase().replace(/[\s_-]+/g, " ");

let options; // each is [label, title]
let activeIndex, isNewClassMode, onSelect;

// Calls `callback` with the selected label. Any `suggestion`, even "", prompts for a new class.
export function openClassPicker(title, callback, suggestion) {
  isNewClassMode = suggestion !== undefined;
  onSelect = callback;
  $("#picker-title").textContent = title;
  input.placeholder = isNewClassMode ? "A descriptive class name" : "Search the classes";
  input.value = suggestion ?? "";
  updateOptions();
  dialog.showModal();
  input.select();
}

function updateOptions() {
  const text = input.value.trim();
  const query = normalizeName(text);
  const classes = [...state.model.classes, ...state.annotations.classes.map((name) => [name, name])];
  const scoreMatch = ([, title]) =>
    (title === text) + (normalizeName(title) === query) + normalizeName(title).startsWith(query);
  const matches = classes.filter(([, title]) => normalizeName(title).includes(query));
  matches.sort((a, b) => scoreMatch(b) - scoreMatch(a));
  options = isNewClassMode && !query ? [] : matches.slice(0, MAX_OPTIONS);
  if (query && !matches.some(([, title]) => normalizeName(title) === query)) {
    options.splice(isNewClassMode ? 0 : Infinity, 0, [input.value, `New class “${text}”`]);
    // A class of miscellaneous images raises the false-accept rate, unlike reject images.
    if (state.model.catch_all_names.includes(query.replace(/[ ()]/g, ""))) {
      options.unshift([REJECT_LABEL, "Reject: it belongs to no class"]);
    }
  }
  highlightOption(0);
}

function highlightOption(index) {
  activeIndex = Math.max(0, Math.min(index, options.length - 1));
  const list = setChildren($("#choices"), options.map(createOption));
  list.children[activeIndex]?.scrollIntoView({ block: "nearest" });
  input.setAttribute("aria-activedescendant", `choice-${activeIndex}`);
}

function createOption([, title], index) {
  const properties = { id: `choice-${index}`, role: "option", ariaSelected: index === activeIndex };
  return createElement("li", { ...properties, onclick: () => selectOption(index) }, title);
}

function selectOption(index) {
  if (!options[index]) return;
  dialog.close();
  onSelect(options[index][0]);
}

input.oninput = updateOptions;
input.onkeydown = (event) => {
  const step = { ArrowUp: -1, ArrowDown: 1, Enter: 0 }[event.key];
  if (step === undefined || event.isComposing) return;
  event.preventDefault();
  event.stopPropagation();
  if (step) highlightOption(activeIndex + step);
  else selectOption(activeIndex);
};
