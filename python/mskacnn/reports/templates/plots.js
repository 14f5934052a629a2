"use strict";
const NO_NUMBER = 255;
const LEFT = 46, RIGHT = 392, TOP = 8, BOTTOM = 142;
const PALETTE = ["#0072b2", "#d55e00", "#cc79a7", "#e69f00", "#56b4e9", "#7f3c8d", "#8c6d31", "#444444"];
const VERDICT_COLOURS = [null, "var(--pass)", "var(--fail)", "var(--retest)"];

let classes, goodClass, faults;

function getClassColour(name) {
  if (name === goodClass) return "#a9d3b5";
  if (name === "shaft") return "#8a94a0";
  if (!faults.includes(name)) faults.push(name);
  return PALETTE[faults.indexOf(name) % PALETTE.length];
}

const decodeBase64 = text => Uint8Array.from(atob(text), character => character.charCodeAt(0));
const formatSignificant = number => String(Number(number.toPrecision(4)));

function add(parent, tag, attributes = {}, text = "") {
  const inSvg = tag === "svg" || parent instanceof SVGElement;
  const child = inSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return parent.appendChild(child);
}

function computeTicks(low, high) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 5));
  const step = power * [1, 2, 5, 10].find(factor => (high - low) / (factor * power) <= 6);
  const first = Math.ceil(low / step);
  return Array.from({length: Math.floor(high / step) - first + 1}, (_, index) => (first + index) * step);
}

// Create a figure with axes. Return its scales `x` and `y`, and its drawing functions.
function createPlot(parent, title, xMax, xUnit, low, high) {
  if (high - low <= 1e-9 * Math.abs(high)) [low, high] = [low - (Math.abs(low) || 1), high + (Math.abs(high) || 1)];
  const figure = add(parent, "figure");
  add(add(figure, "figcaption"), "strong", {}, title);
  const svg = add(figure, "svg", {viewBox: "0 0 400 170", role: "img", "aria-label": title});
  const x = value => LEFT + (RIGHT - LEFT) * value / xMax;
  const y = value => BOTTOM - (BOTTOM - TOP) * (value - low) / (high - low);
  for (const tick of computeTicks(low, high)) {
    add(svg, "path", {d: `M${LEFT} ${y(tick)}H${RIGHT}`, stroke: "var(--rule)"});
    const label = tick && Math.abs(tick) < 1e-3 ? tick.toExponential(1) : formatSignificant(tick);
    add(svg, "text", {x: LEFT - 4, y: y(tick) + 4, "text-anchor": "end"}, label);
  }
  for (const tick of computeTicks(0, xMax)) {
    add(svg, "text", {x: x(tick), y: 166, "text-anchor": x(tick) > RIGHT - 10 ? "end" : "middle"}, tick ? formatSignificant(tick) : `0 ${xUnit}`);
  }
  const caption = add(figure, "figcaption");
  const drawBox = (left, right, top, bottom, fill, opacity = 1) =>
    add(svg, "rect", {x: left, y: top, width: Math.max(right - left, 1), height: bottom - top, fill, opacity, "shape-rendering": "crispEdges"});
  const addLegendEntry = (name, text) => add(caption, "span", {class: "key", style: `--key:${getClassColour(name)}`}, text);
  return {svg, caption, x, y, drawBox, addLegendEntry};
}

const dequantizeLevel = (series, level) => series.low + (series.high - series.low) * level / (NO_NUMBER - 1);
const appendUnit = (title, unit) => unit ? `${title} (${unit})` : title;

function drawWaveform(parent, {waveform, windows, duration_s, unit}) {
  const {caption, x, y, drawBox} = createPlot(parent, appendUnit("Waveform", unit), duration_s, "s", waveform.low, waveform.high);
  const levels = decodeBase64(waveform.levels), count = levels.length / 2, bucket_s = duration_s / count;
  for (let index = 0; index < count; index++) {
    const low = levels[2 * index], high = levels[2 * index + 1], time_s = index * bucket_s;
    const scored = windows && time_s + bucket_s > windows.start_s && time_s < windows.stop_s;
    const [left, right] = [x(time_s), x(time_s + bucket_s)];
    if (low === NO_NUMBER || high === NO_NUMBER) drawBox(left, right, TOP, BOTTOM, "var(--error)");
    else drawBox(left, right, y(dequantizeLevel(waveform, high)) - 0.5, y(dequantizeLevel(waveform, low)) + 0.5, scored ? "#35506e" : "#b9c1cb");
  }
  if (!windows || windows.start_s > bucket_s || windows.stop_s < duration_s - bucket_s) caption.append("Grey was not scored. ");
  if (levels.includes(NO_NUMBER)) caption.append("Purple is missing, NaN or infinite.");
}

function drawProbabilities(parent, {windows, duration_s}) {
  const {caption, x, y, drawBox, addLegendEntry} = createPlot(parent, "Probabilities over time", duration_s, "s", 0, 1);
  const probabilities = decodeBase64(windows.probabilities);
  decodeBase64(windows.verdicts).forEach((verdict, index) => {
    const start_s = windows.start_s + index * windows.bar_s;
    const [left, right] = [x(start_s), x(Math.min(start_s + windows.bar_s, windows.stop_s))];
    let stackHeight = 0;
    classes.forEach((name, column) => {
      const fraction = probabilities[index * classes.length + column] / 255;
      if (fraction) drawBox(left, right, y(stackHeight + fraction), y(stackHeight), getClassColour(name));
      stackHeight += fraction;
    });
    drawBox(left, right, BOTTOM + 4, BOTTOM + 10, VERDICT_COLOURS[verdict]);
  });
  classes.forEach(name => addLegendEntry(name, name));
  add(caption, "div", {}, "Strip: windows that pass (green), fail (red) or are in doubt (brown).");
}

function drawSpectrum(parent, {spectrum, unit}) {
  const {svg, caption, x, y, drawBox, addLegendEntry} = createPlot(parent, appendUnit("Envelope spectrum", unit), spectrum.top_hz, "Hz", 0, 1.05 * spectrum.high || 1);
  const formatRange = ([low, high], digits) => [...new Set([low.toFixed(digits), high.toFixed(digits)])].join(" to ");
  for (const [name, [low, high]] of Object.entries(spectrum.marks_hz)) {
    for (const harmonic of name === "shaft" ? [1] : [1, 2, 3]) {
      if (harmonic * high > spectrum.top_hz) break;
      drawBox(x(harmonic * low) - 1.5, x(harmonic * high) + 1.5, TOP, BOTTOM + 8, getClassColour(name), harmonic > 1 ? 0.25 : 0.6);
    }
    addLegendEntry(name, `${name} ${formatRange([low, high], 1)} Hz`);
  }
  const levels = decodeBase64(spectrum.levels);
  const points = Array.from(levels, (level, index) => `${x(index / levels.length * spectrum.top_hz)},${y(dequantizeLevel(spectrum, level))}`);
  add(svg, "polyline", {points: points.join(" "), fill: "none", stroke: "var(--ink)", "stroke-width": 0.8});
  const marks = !spectrum.rpm.length ? "Give --rpm to mark frequencies."
    : `Marks are for the ${spectrum.is_measured ? "measured" : "stated"} ${formatRange(spectrum.rpm, 0)} rpm; ${Object.keys(spectrum.marks_hz).length > 1 ? "paler ones are harmonics" : "the model names no bearing"}.`;
  add(caption, "div", {}, `From ${formatSignificant(spectrum.start_s)} to ${formatSignificant(spectrum.stop_s)} s. ${marks}`);
}

// Draw the plots of the element `point` from its `data-evidence`. An ancestor has the model's classes.
function draw(point) {
  if (!point.dataset.evidence || point.querySelector(".plots")) return;
  const model = point.closest("[data-classes]").dataset;
  [classes, goodClass] = [JSON.parse(model.classes), JSON.parse(model.good)];
  faults = classes.filter(name => name !== goodClass);
  const evidence = JSON.parse(point.dataset.evidence), plots = add(point, "div", {class: "plots"});
  if (evidence.duration_s) drawWaveform(plots, evidence);
  if (evidence.windows && classes.length > 1) drawProbabilities(plots, evidence);
  if (evidence.spectrum) drawSpectrum(plots, evidence);
}
