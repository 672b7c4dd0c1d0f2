// The threshold slider. The server precomputes the operating point of each step.

import { $, createBar, formatNumber, setChildren } from "./dom.js";
import { fetchJson, showError, state, submitCommand } from "./store.js";
import { openView } from "./views.js";

const STEPS_PER_BIN = 2;
const form = $("#threshold");
const slider = $("#slider");

let model, step, hasTypedValue, typedValueRequest;

const findModelStep = () => model.steps.find(({ threshold }) => threshold === model.threshold);

export function renderThreshold() {
  if (model === state.model) return renderButtons(); // keeps a value that is being typed
  model = state.model;
  step = findModelStep();
  slider.max = model.steps.length - 1;
  renderStep();
}

function renderStep() {
  hasTypedValue = false;
  const noScoresText = "This model stores no out-of-fold scores.";
  const noRejectsText = "Requires reject images that were not picked for review: utl fit --reject.";
  slider.value = model.steps.findLastIndex(({ threshold }) => threshold <= step.threshold);
  slider.ariaValueText = `Threshold ${step.threshold.toFixed(2)}`;
  $("[name=threshold]").value = step.threshold.toFixed(2);
  setChildren($("#histogram"), createHistogramBars(step.threshold));
  renderRate("kept", noScoresText);
  renderRate("accepted", noRejectsText);
  $("#unknown-count strong").textContent = formatNumber(step.unknown);
  $("#unknown-count p").textContent = `Of the ${formatNumber(model.queues.all.length)} images in this review`;
  renderButtons();
}

function renderButtons() {
  // With --threshold, the model's threshold differs from that of its file.
  const isSaved = !hasTypedValue && step.threshold === model.saved_threshold;
  $("#reset").disabled = !hasTypedValue && step.threshold === model.threshold;
  $("#save").disabled = isSaved || Boolean(state.status.busy || state.syncError);
}

function createHistogramBars(threshold) {
  const edges = model.steps.filter((_, index) => index % STEPS_PER_BIN === 0);
  const counts = edges.slice(1).map((edge, index) => edge.unknown - edges[index].unknown);
  const maxCount = Math.max(...counts);
  return counts.map((count, index) =>
    createBar(edges[index].threshold < threshold ? "i.rejected" : "i", count / maxCount),
  );
}

function renderRate(name, fallbackText) {
  const input = $(`[name=${name}]`);
  const bounds = step[`${name}_interval`]?.map((bound) => bound.toFixed(1));
  input.disabled = !bounds;
  input.value = bounds ? step[name].toFixed(1) : "";
  input.closest(".card").querySelector("p").textContent = bounds
    ? `95% interval: ${bounds[0]} to ${bounds[1]}%, out of fold`
    : fallbackText;
}

// Asks the server for the operating point of a typed rate or threshold.
async function applyTypedValue({ target }) {
  if (!target.value || !target.reportValidity()) return;
  try {
    step = await fetchJson(`threshold?${target.name}=${encodeURIComponent(target.value)}`);
    renderStep();
  } catch (error) {
    showError(error.message);
  }
}

for (const input of form.querySelectorAll("input[type=number]")) {
  input.oninput = () => {
    hasTypedValue = true;
    renderButtons();
  };
  input.onchange = (event) => (typedValueRequest = applyTypedValue(event));
  input.onkeydown = ({ key }) => key === "Enter" && input.blur(); // applies the value without saving
}
slider.oninput = () => {
  step = model.steps[slider.value];
  renderStep();
};
$("#reset").onclick = () => {
  step = findModelStep();
  slider.focus();
  renderStep();
};
$("#save").onclick = async () => {
  await typedValueRequest;
  if (hasTypedValue || step.threshold === model.saved_threshold) return; // the value is invalid or unchanged
  if (await submitCommand("threshold", { threshold: step.threshold })) openView("changed");
};
