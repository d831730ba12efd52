// Draws the report. Text from the model enters the page through textContent alone, so it is never read as markup.
"use strict";

/**
 * An entry of the report's kernels, with what this page works out about it.
 * @typedef {Object} Kernel
 * @property {number} index Among those shown.
 * @property {number} listed Its place in the report, which also has the kernels for other shapes.
 * @property {string[]} nodes
 * @property {number[]} reads
 * @property {number[]} writes
 * @property {?number} operations
 * @property {?number} bytes
 * @property {?number} time In microseconds.
 * @property {"arithmetic"|"memory"|"unknown"} bound Which of the card's limits it meets first.
 * @property {Element[]} marks Its shapes in the three drawings.
 * @property {HTMLElement} row
 */

const report = JSON.parse(document.getElementById("data").textContent);
/** @type {Kernel[]} */
const kernels = report.kernels.map((kernel, listed) => ({ ...kernel, listed })).filter((kernel) => kernel.reached);
const byId = (/** @type {string} */ id) => document.getElementById(id);
const sum = (/** @type {number[]} */ numbers) => numbers.reduce((a, b) => a + b, 0);
const largest = (/** @type {number[]} */ numbers) => numbers.reduce((a, b) => Math.max(a, b), -Infinity);
const smallest = (/** @type {number[]} */ numbers) => numbers.reduce((a, b) => Math.min(a, b), Infinity);

/** @type {(parent: Element, tag: string, attributes?: Object, text?: string) => Element} */
function add(parent, tag, attributes = {}, text = "") {
  const child = parent.appendChild(document.createElementNS(parent.namespaceURI, tag));
  for (const [name, value] of Object.entries(attributes)) child.setAttribute(name, value);
  child.textContent = text;
  return child;
}

/** @type {(list: Element, pairs: Object<string, string>) => void} */
function fillTerms(list, pairs) {
  list.replaceChildren();
  for (const [term, text] of Object.entries(pairs).filter(([, text]) => text)) {
    add(list, "dt", {}, term);
    add(list, "dd", {}, text);
  }
}

/** @type {(amount: ?number, unit: string) => string} */
function quantity(amount, unit) {
  if (amount === null || !Number.isFinite(amount)) return "";
  const power = Math.min(Math.max(Math.floor(Math.log10(amount / 0.9995) / 3), 0), 5);
  return `${Number((amount / 1000 ** power).toPrecision(3))} ${["", "k", "M", "G", "T", "P"][power]}${unit}`;
}

const microseconds = (/** @type {?number} */ time) => (time ? `${time.toFixed(1)} µs` : "");
const percent = (/** @type {?number} */ share) => (share ? `${(100 * share).toFixed(share < 0.1 ? 1 : 0)}%` : "");
const shapeText = (/** @type {Array} */ shape) => (shape.length ? shape.join("×") : "scalar");

// ---- What is known of each kernel ----

function findRoof() {
  if (report.peak_flop_per_s && report.peak_bytes_per_s)
    return { source: `the limits of the ${report.measured_on}`, flops: report.peak_flop_per_s, bandwidth: report.peak_bytes_per_s };
  const card = report.nominal_card;
  if (!card) return null;
  return { source: `the nominal limits of the ${card.name}`, flops: card.peak_flop_per_s, bandwidth: card.peak_bytes_per_s };
}

const roof = findRoof();

function annotateKernels() {
  const typesOf = (tensors) => [...new Set(tensors.map((text) => text.split(" ")[0]))].join(", ");
  kernels.forEach((kernel, index) => {
    const limits = roof && kernel.bytes ? [kernel.operations / roof.flops, kernel.bytes / roof.bandwidth] : null;
    kernel.index = index;
    kernel.time = report.measured_on ? 1000 * kernel.median_ms : kernel.tuned_us;
    kernel.title = kernel.tactic && kernel.tactic !== "host" ? kernel.tactic : kernel.name;
    kernel.precision = typesOf(kernel.outputs);
    kernel.bound ??= !limits ? "unknown" : limits[0] > limits[1] ? "arithmetic" : "memory";
    kernel.leastTime = 1000 * kernel.limit_ms || (limits && 1e6 * largest(limits));
    kernel.efficiency = kernel.leastTime && kernel.time ? kernel.leastTime / kernel.time : null;
    kernel.marks = [];
    const texts = [kernel.name, kernel.tactic, kernel.configuration, kernel.nodes, kernel.inputs, kernel.outputs];
    kernel.searched = texts.flat().join("\n").toLowerCase();
  });
}

/** Ties a shape in a drawing to its kernel. @type {(kernel: Kernel, shape: Element, hint?: string) => void} */
function mark(kernel, shape, hint = "") {
  shape.dataset.kernel = kernel.index;
  shape.classList.add(kernel.bound);
  add(shape, "title", {}, `${hint}#${kernel.listed} ${kernel.title}: ${kernel.nodes.join(", ")}`);
  kernel.marks.push(shape);
}

// ---- The header ----

function showSummary() {
  const idle = report.kernels.length - kernels.length;
  document.title = byId("title").textContent = report.title;
  fillTerms(byId("facts"), {
    Device: report.measured_on ?? report.arch ?? "CPU",
    Precision: report.precision,
    Kernels: kernels.length + (idle ? ` (and ${idle} for other shapes or branches)` : ""),
    Inference: microseconds(1000 * report.median_ms),
    [report.measured_on ? "Kernels timed alone" : "Kernels as tuned"]: microseconds(sum(kernels.map((k) => k.time ?? 0))),
    Weights: quantity(report.weight_bytes, "B"),
    Activations: report.arch && quantity(report.activation_bytes, "B"),
    Ferrule: report.version,
  });
  const lines = report.profiles.flatMap((profile, number) =>
    profile.map((range) =>
      `Profile ${number}, ${range.name}: ${shapeText(range.min)} to ${shapeText(range.max)}, tuned for ${shapeText(range.opt)}`));
  const ports = (side, list) => list.map((port) => `${side} ${port.name}: ${port.dtype} ${shapeText(port.shape)}`);
  for (const line of [...ports("Input", report.inputs), ...ports("Output", report.outputs), ...lines])
    add(byId("tensors").lastChild, "li", {}, line);
}

function showVerdict() {
  const verdict = report.verdict, box = byId("verdict");
  const error = (number) => number?.toExponential(1) ?? "not finite";
  box.className = verdict.status;
  box.firstChild.textContent = `Guard: ${verdict.summary}`;
  const lines = [
    ...(verdict.outputs ?? []).map((output) =>
      `${output.name}: relative error ${error(output.relative_error)}, worst ${error(output.worst_error)}. ${output.problem ?? ""}`),
    ...(verdict.culprits ?? []).map((culprit) => `Left out: ${culprit.kind} ${culprit.name}`),
    ...(verdict.unchecked ?? []).map((gap) => `Unchecked: ${gap}`),
  ];
  for (const line of lines) add(box.lastChild, "li", {}, line);
}

// ---- The graph ----

/** The inputs, kernels and outputs in order, each with the earlier vertices that it reads. */
function graphVertices() {
  const writers = new Map(), vertices = [];
  function append(vertex, reads, writes) {
    vertex.sources = [...new Set(reads.flatMap((buffer) => writers.get(buffer) ?? []))];
    vertex.readers = [];
    for (const source of vertex.sources) source.readers.push(vertex);
    for (const buffer of writes) writers.has(buffer) ? writers.get(buffer).push(vertex) : writers.set(buffer, [vertex]);
    vertices.push(vertex);
  }
  const ports = (kind) => report.buffers.filter((buffer) => buffer.kind === kind);
  for (const port of ports("input")) append({ lines: [port.name, "input"] }, [], [port.number]);
  for (const kernel of kernels) {
    const more = kernel.nodes.length > 1 ? ` +${kernel.nodes.length - 1}` : "";
    const lines = [(kernel.nodes[0] ?? kernel.name) + more, `${kernel.title} ${microseconds(kernel.time)}`];
    append({ kernel, lines }, kernel.reads, kernel.writes);
  }
  for (const port of ports("output")) append({ lines: [port.name, "output"] }, [port.number], []);
  return vertices;
}

/** Rows follow the longest path, and a vertex sits just above its first reader, under the middle of its sources. */
function layOut(vertices) {
  for (const vertex of vertices) vertex.row = Math.max(largest(vertex.sources.map((source) => source.row + 1)), 0);
  for (const vertex of [...vertices].reverse())
    if (vertex.readers.length) vertex.row = smallest(vertex.readers.map((reader) => reader.row - 1));
  const rows = [];
  for (const vertex of vertices) (rows[vertex.row] ??= []).push(vertex);
  rows.forEach((row) => {
    for (const vertex of row) vertex.column = sum(vertex.sources.map((source) => source.column)) / (vertex.sources.length || 1);
    row.sort((a, b) => a.column - b.column).forEach((vertex, place) => (vertex.column = place - (row.length - 1) / 2));
  });
}

function drawGraph() {
  const [width, height, across, down, margin, letters] = [150, 30, 160, 46, 50, 23];
  const vertices = graphVertices(), svg = byId("graph");
  if (!vertices.length) return;
  layOut(vertices);
  const middle = largest(vertices.map((vertex) => vertex.column)) * across + width / 2 + margin;
  svg.setAttribute("width", 2 * middle);
  svg.setAttribute("height", (largest(vertices.map((vertex) => vertex.row)) + 1) * down);
  const place = (vertex) => [middle + vertex.column * across, vertex.row * down + 4];
  for (const vertex of vertices)
    for (const source of vertex.sources) {
      const [x0, y0] = place(source), [x1, y1] = place(vertex), rows = vertex.row - source.row;
      // An edge that skips rows goes round their side.
      const side = x0 + x1 < 2 * middle ? -1 : 1, edge = (side * width) / 2;
      const lane = side * (Math.max(side * x0, side * x1) + width / 2 + Math.min(14 + 5 * rows, margin + 10));
      const d = rows > 1
        ? `M${x0 + edge} ${y0 + 20}C${lane} ${y0 + 30} ${lane} ${y1} ${x1 + edge} ${y1 + 10}`
        : `M${x0} ${y0 + height}C${x0} ${y1} ${x1} ${y0 + height} ${x1} ${y1}`;
      add(svg, "path", { d });
    }
  for (const vertex of vertices) {
    const group = add(svg, "g", { transform: `translate(${place(vertex)})`, class: vertex.kernel ? "" : "unknown" });
    add(group, "rect", { x: -width / 2, width, height, rx: vertex.kernel ? 4 : height / 2 });
    vertex.lines.forEach((line, i) =>
      add(group, "text", { y: 13 + 12 * i }, line.length > letters + 3 * i ? `…${line.slice(1 - letters - 3 * i)}` : line));
    if (vertex.kernel) mark(vertex.kernel, group);
  }
  svg.parentNode.scrollLeft = middle - svg.parentNode.clientWidth / 2;
}

// ---- The roofline and the memory plan ----

/** Maps whole decades that cover `values` onto the span from `start` to `end`. */
function logarithmicAxis(values, start, end) {
  const low = Math.floor(Math.log10(smallest(values))), high = Math.floor(Math.log10(largest(values))) + 1;
  const place = (value) => start + ((end - start) * (Math.log10(value) - low)) / (high - low);
  return Object.assign(place, { ticks: Array.from({ length: high - low + 1 }, (_, i) => Number(`1e${low + i}`)) });
}

function drawRoofline() {
  const svg = byId("roofline"), [left, right, top, bottom] = [34, 386, 8, 180];
  const limit = (intensity) => Math.min(roof.flops, roof.bandwidth * intensity);
  const points = kernels.filter((kernel) => kernel.operations && kernel.bytes && (kernel.time || roof)).map((kernel) => {
    const intensity = kernel.operations / kernel.bytes;
    return { kernel, intensity, rate: kernel.time ? (1e6 * kernel.operations) / kernel.time : limit(intensity) };
  });
  if (!points.length) {
    svg.remove();
    byId("roofline-note").textContent = "No kernel states its arithmetic and memory traffic.";
    return;
  }
  const ridge = roof ? [roof.flops / roof.bandwidth] : [];
  const x = logarithmicAxis([...points.map((point) => point.intensity), ...ridge], left, right);
  const corners = roof ? [x.ticks[0], ridge[0], x.ticks.at(-1)] : [];
  const y = logarithmicAxis([...points.map((point) => point.rate), ...corners.map(limit)], bottom, top);
  for (const tick of x.ticks) {
    add(svg, "path", { d: `M${x(tick)} ${top}V${bottom}` });
    add(svg, "text", { x: x(tick), y: bottom + 12, "text-anchor": "middle" }, String(tick));
  }
  for (const tick of y.ticks) {
    add(svg, "path", { d: `M${left} ${y(tick)}H${right}` });
    add(svg, "text", { x: left - 3, y: y(tick) + 3, "text-anchor": "end" }, quantity(tick, ""));
  }
  add(svg, "text", { x: right, y: bottom + 26, "text-anchor": "end" }, "FLOP/s against FLOP per byte");
  if (roof) add(svg, "path", { class: "roof", d: `M${corners.map((at) => `${x(at)} ${y(limit(at))}`).join("L")}` });
  for (const { kernel, intensity, rate } of points)
    mark(kernel, add(svg, "circle", { cx: x(intensity), cy: y(rate), r: 3.5, class: kernel.time ? "" : "untimed" }));
  byId("roofline-note").textContent = [
    roof && `The roof is ${quantity(roof.flops, "FLOP/s")} and ${quantity(roof.bandwidth, "B/s")}: ${roof.source}.`,
    points.some((point) => !point.kernel.time) && "Hollow kernels were not timed, and are drawn at their limit.",
  ].filter(Boolean).join(" ");
}

function drawMemory() {
  const svg = byId("memory"), [left, right, top, bottom] = [46, 386, 6, 134];
  const writers = new Map([...kernels].reverse().flatMap((kernel) => kernel.writes.map((number) => [number, kernel])));
  const buffers = report.buffers.filter((buffer) => buffer.bytes && writers.has(buffer.number));
  const growing = report.buffers.filter((buffer) => buffer.kind === "growing").length;
  byId("memory-note").textContent = !report.arch
    ? "A CPU engine has no memory plan."
    : `${buffers.length} buffers of ${quantity(sum(buffers.map((buffer) => buffer.bytes)), "B")} in all share ` +
      `${quantity(report.activation_bytes, "B")} at the tuned shapes.` + (growing ? ` Data sizes ${growing} more.` : "");
  if (!buffers.length) return svg.remove();
  const shownBefore = [0];
  for (const kernel of report.kernels) shownBefore.push(shownBefore.at(-1) + kernel.reached);
  const x = (listed) => left + ((right - left) * shownBefore[listed]) / kernels.length;
  const y = (offset) => bottom - ((bottom - top) * offset) / report.activation_bytes;
  add(svg, "path", { d: `M${left} ${top}V${bottom}H${right}` });
  add(svg, "text", { x: left - 3, y: top + 6, "text-anchor": "end" }, quantity(report.activation_bytes, "B"));
  add(svg, "text", { x: left, y: bottom + 12 }, `kernel ${kernels[0].listed}`);
  add(svg, "text", { x: right, y: bottom + 12, "text-anchor": "end" }, String(kernels.at(-1).listed));
  for (const { number, first, last, offset, bytes } of buffers) {
    const box = { x: x(first), width: x(last + 1) - x(first), y: y(offset + bytes), height: Math.max(bottom - y(bytes), 0.5) };
    mark(writers.get(number), add(svg, "rect", box), `${quantity(bytes, "B")} from `);
  }
}

// ---- The table, and choosing from it ----

const COLUMNS = [
  { title: "#", width: "8%", numeric: true, key: (k) => k.index, text: (k) => String(k.listed) },
  { title: "Source nodes", width: "33%", key: (k) => k.nodes.join(", ") },
  { title: "Tactic", width: "21%", key: (k) => k.title },
  { title: "Precision", width: "12%", key: (k) => k.precision },
  { title: "Time", width: "12%", numeric: true, key: (k) => k.time ?? 0, text: (k) => microseconds(k.time) },
  { title: "Of its limit", width: "14%", numeric: true, key: (k) => k.efficiency ?? 0,
    text: (k) => percent(k.efficiency) || (k.bound === "unknown" ? "" : k.bound) },
];

function sortBy(column, heading) {
  const before = heading.getAttribute("aria-sort"), descending = before ? before === "ascending" : column.numeric;
  for (const other of heading.parentNode.children) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
  const keyed = kernels.map((kernel) => [column.key(kernel), kernel.row]), body = byId("kernels").tBodies[0];
  keyed.sort(([a], [b]) => (descending ? -1 : 1) * ((a > b) - (a < b)));
  body.replaceChildren();
  for (const [, row] of keyed) body.append(row);
}

function fillTable() {
  const table = byId("kernels"), style = (column) => ({ class: column.numeric ? "number" : "" });
  for (const column of COLUMNS) {
    const heading = add(table.tHead.rows[0], "th", { ...style(column), width: column.width });
    add(heading, "button", {}, column.title).onclick = () => sortBy(column, heading);
  }
  table.tHead.rows[0].cells[0].setAttribute("aria-sort", "ascending");
  for (const kernel of kernels) {
    kernel.row = add(table.tBodies[0], "tr", { "data-kernel": kernel.index, class: kernel.bound });
    for (const column of COLUMNS) add(kernel.row, "td", style(column), (column.text ?? column.key)(kernel));
  }
}

/** @type {?Kernel} */
let chosen = null;

function choose(/** @type {Kernel} */ kernel) {
  for (const element of chosen ? [chosen.row, ...chosen.marks] : []) element.classList.remove("chosen");
  chosen = kernel;
  for (const element of [kernel.row, ...kernel.marks]) element.classList.add("chosen");
  for (const element of [kernel.row, kernel.marks[0]]) {
    const pane = element.closest(".scroll"), outer = pane.getBoundingClientRect(), inner = element.getBoundingClientRect();
    if (inner.top < outer.top + 24 || inner.bottom > outer.bottom) pane.scrollTop += inner.top - outer.top - outer.height / 2;
    if (inner.left < outer.left || inner.right > outer.right) pane.scrollLeft += inner.left - outer.left;
  }
  const withRate = (amount, unit) => quantity(amount, unit) + (amount && kernel.time ? ` at ${quantity((1e6 * amount) / kernel.time, `${unit}/s`)}` : "");
  byId("selected").textContent = `Kernel ${kernel.listed}: ${kernel.name}`;
  fillTerms(byId("details"), {
    Nodes: kernel.nodes.join(", "),
    Tactic: `${kernel.tactic} ${kernel.configuration}`.trim(),
    Reads: kernel.inputs.join("\n"),
    Writes: kernel.outputs.join("\n"),
    Time: microseconds(kernel.time) || "not timed",
    Limit: kernel.leastTime && `${kernel.leastTime.toPrecision(3)} µs, set by ${kernel.bound}`,
    Arithmetic: withRate(kernel.operations, "FLOP"),
    Traffic: withRate(kernel.bytes, "B"),
  });
}

function search() {
  const words = byId("search").value.toLowerCase().split(/\s+/);
  for (const kernel of kernels) {
    kernel.row.hidden = !words.every((word) => kernel.searched.includes(word));
    for (const shape of kernel.marks) shape.classList.toggle("unmatched", kernel.row.hidden);
  }
  const found = kernels.filter((kernel) => !kernel.row.hidden), time = microseconds(sum(found.map((k) => k.time ?? 0)));
  byId("count").textContent = `${found.length} of ${kernels.length}${time && `, ${time}`}`;
  if (found.length && !found.includes(chosen)) choose(found[0]);
}

function onKey(/** @type {KeyboardEvent} */ event) {
  if (event.key === "/" && event.target !== byId("search")) {
    byId("search").focus();
  } else if (chosen && (event.key === "ArrowDown" || event.key === "ArrowUp")) {
    let row = chosen.row;
    do row = event.key === "ArrowDown" ? row.nextSibling : row.previousSibling;
    while (row?.hidden);
    if (row) choose(kernels[row.dataset.kernel]);
  } else {
    return;
  }
  event.preventDefault();
}

annotateKernels();
showSummary();
showVerdict();
drawGraph();
drawRoofline();
drawMemory();
fillTable();
search();
byId("search").oninput = search;
document.onkeydown = onKey;
document.onclick = (event) => {
  const target = event.target.closest("[data-kernel]");
  if (target) choose(kernels[target.dataset.kernel]);
};
