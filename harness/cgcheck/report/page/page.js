"use strict";
// Names and messages only ever become text nodes.
const ORDER = ["fail", "error", "missing", "known", "pass", "unsupported"];
const PAGE = 100;
const NOT_FINITE = 1e9;
const data = JSON.parse(document.getElementById("data").textContent);
const cases = data.rows.map((row, number) => {
  const item = {};
  data.columns.forEach((name, index) => (item[name] = row[index]));
  item.checks = data.checks[item.checks];
  if (number >= data.present) item.verdict = "missing";
  return item;
});
cases.sort((a, b) => ORDER.indexOf(a.verdict) - ORDER.indexOf(b.verdict));
const form = document.getElementById("filters");
const list = document.getElementById("list");
const more = document.getElementById("more");
let matching = [];

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}
const html = (tag, attributes, ...children) => fill(document.createElement(tag), attributes, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

function shade(error, allowed) {
  if (error >= NOT_FINITE) return "#7b2fbe";
  if (error <= allowed) return "#9fd3ab";
  const depth = Math.min(1, Math.log(error / allowed) / Math.log(30));
  return `hsl(2 80% ${72 - 40 * depth}%)`;
}

function picture(item) {
  const requests = [...new Set(item.errors.flatMap((step) => step.requests))].sort((a, b) => a - b);
  const column = new Map(requests.map((request, index) => [request, index]));
  const width = Math.max(6, Math.min(46, Math.floor(900 / requests.length)));
  const [left, top, height] = [100, 18, 20];
  const drawing = svg("svg", {
    width: left + width * requests.length + 20,
    height: top + height * item.errors.length,
    role: "img",
    "aria-label": "Error by step and request",
  });
  const label = (x, y, text, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  drawing.append(label(left - 8, 12, "request", "end"));
  requests.forEach((request, index) => {
    if (index % Math.ceil(28 / width) === 0) {
      drawing.append(label(left + width * (index + 0.5), 12, request, "middle"));
    }
  });
  item.errors.forEach((step, row) => {
    const y = top + height * row;
    drawing.append(label(left - 8, y + 14, step.step, "end"));
    step.requests.forEach((request, index) => {
      const error = step.errors[index];
      const x = left + width * column.get(request);
      const title = `${step.step}, request ${request}: ${error >= NOT_FINITE ? "not finite" : error}`;
      const colour = shade(error, item.tolerance ?? Infinity);
      drawing.append(svg("rect", { x, y, width, height, fill: colour }, svg("title", {}, title)));
    });
  });
  const caption = `Green is within the tolerance of ${item.tolerance ?? "the engine"}, ` +
    "darker red is further off, and purple is NaN or infinite.";
  return html("figure", {}, html("div", { class: "wide" }, drawing),
    html("figcaption", { class: "quiet" }, caption));
}

function addresses(findings) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell ?? "")));
  return html("div", { class: "wide" }, html("table", { class: "addresses" },
    row("th", ["field", "captured", "replayed"]),
    ...findings.map((finding) => row("td", [finding.field, finding.captured, finding.replayed]))));
}

function body(item) {
  const padding = item.padded === null ? "" : item.padded ? ", padded" : ", unpadded";
  const error = item.error === null ? "" : `; largest error ${item.error}`;
  const parts = [html("p", { class: "quiet" }, `${item.mode}, ${item.batch}${padding}${error}`)];
  if (item.checks.length) parts.push(html("p", { class: "quiet checks" }, `Checks: ${item.checks.join(", ")}`));
  if (item.reason) parts.push(html("p", {}, item.reason));
  for (const finding of item.findings) {
    const kind = html("strong", {}, finding.kind + (finding.hazard ? " (hazard)" : ""));
    const step = html("span", { class: "quiet" }, finding.step ? ` [${finding.step}]` : "");
    parts.push(html("p", {}, kind, `: ${finding.message}`, step));
    if (finding.log) parts.push(html("pre", {}, finding.log));
  }
  const located = item.findings.filter((finding) => finding.captured);
  if (located.length) parts.push(addresses(located));
  if (item.errors.some((step) => step.requests.length)) parts.push(picture(item));
  if (item.repeat) parts.push(html("pre", { class: "repeat" }, item.repeat));
  return html("div", {}, ...parts);
}

function entry(item) {
  const remarks = [item.change, ...new Set(item.findings.map((finding) => finding.kind))];
  const details = html("details", {}, html("summary", {},
    html("span", { class: `badge ${item.verdict}` }, item.verdict),
    html("code", {}, item.id),
    html("span", { class: "quiet" }, ` ${remarks.filter(Boolean).join(", ")}`)));
  details.addEventListener("toggle", () => details.append(body(item)), { once: true });
  return details;
}

function showMore() {
  const shown = list.children.length;
  list.append(...matching.slice(shown, shown + PAGE).map(entry));
  more.hidden = list.children.length === matching.length;
}

function filter(exactId) {
  const { text, ...choices } = Object.fromEntries(new FormData(form));
  const words = (item) =>
    [item.id, item.change, item.reason, ...item.findings.map((f) => `${f.kind} ${f.message}`)];
  matching = cases.filter((item) => exactId ? item.id === exactId :
    Object.entries(choices).every(([key, value]) => !value || String(item[key]) === value) &&
    (!text || words(item).join(" ").toLowerCase().includes(text.toLowerCase())));
  document.getElementById("count").textContent = `${matching.length} of ${cases.length} cases`;
  list.replaceChildren();
  showMore();
  if (matching.length === 1) list.firstChild.open = true;
}

function choose(values, exactId) {
  for (const field of form.elements) if (field.name) field.value = values[field.name] ?? "";
  filter(exactId);
}

form.addEventListener("input", () => filter());
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => choose({}));
more.addEventListener("click", showMore);
document.addEventListener("click", ({ target: { dataset } }) => {
  if (dataset.case) choose({ text: dataset.case }, dataset.case);
  if (dataset.backend) {
    choose(dataset);
    document.getElementById("cases").scrollIntoView();
  }
});
filter();
