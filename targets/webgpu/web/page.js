// The demo page: loads the model, checks its bits, and runs what the visitor gives it.

import { load } from "../model.js";
import { imageLayout, imageValues, likelyScaling } from "./images.js";
import { element, heading, tensorView } from "./results.js";
import { openNpz, readSamples } from "./samples.js";

const TIMING_MS = 300;
const MOST_TIMED_RUNS = 50;
const FATAL = { "no-webgpu": "No WebGPU", "device-lost": "Device lost" };

const byId = (id) => document.getElementById(id);
const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
const milliseconds = (ms) => `${ms.toFixed(ms < 10 ? 2 : ms < 100 ? 1 : 0)} ms`;

let model;
/** The only input, if it can take a picture. */
let imagePort;
/** The visitor's picture, and the inputs and results that are on show. */
let bitmap;
let shown;
let work = Promise.resolve();

function setCard(id, tone, verdict, detail) {
  const card = byId(id);
  card.className = `card ${tone}`;
  card.querySelector("strong").textContent = verdict;
  card.querySelector("p").textContent = detail;
}

function stop(error) {
  setCard("gpu", "bad", FATAL[error.reason] ?? "Cannot start", error.message);
  for (const id of ["bits", "time"]) {
    if (byId(id).classList.contains("open")) setCard(id, "open", "Not run", "It needs a GPU.");
  }
  byId("controls").disabled = true;
  byId("retry").hidden = error.reason === "no-webgpu";
}

/** Jobs run one after another, so a slow file cannot replace the results of a later one. */
function enqueue(job) {
  work = work.then(async () => {
    byId("problem").textContent = "";
    document.body.ariaBusy = "true";
    try {
      await job();
    } catch (error) {
      if (error.reason === "device-lost") stop(error);
      else byId("problem").textContent = error.message;
    }
    document.body.ariaBusy = "false";
  });
}

/** The median time of one batch, from arrays to arrays. */
async function time(inputs, options) {
  const first = model.inputs
    .filter(({ name }) => inputs.has(name))
    .map(({ name, size }) => [name, inputs.get(name).slice(0, model.batch * size)]);
  const times = [];
  const end = performance.now() + TIMING_MS;
  do {
    const start = performance.now();
    await model.run(new Map(first), options);
    times.push(performance.now() - start);
  } while (performance.now() < end && times.length < MOST_TIMED_RUNS);
  const median = times.sort((a, b) => a - b)[times.length >> 1];
  const what = model.batch === 1 ? "One sample" : `A batch of ${model.batch}`;
  const detail = `${what}. The median of ${counted(times.length, "run")}.`;
  setCard("time", "", milliseconds(median), detail);
}

/** Runs the samples that came with the export, and compares with the reference's codes. */
async function checkBits() {
  const response = await fetch(new URL("check.npz", import.meta.url), { cache: "no-cache" });
  if (!response.ok) {
    setCard("bits", "open", "Not checked", `demo/check.npz gives status ${response.status}.`);
    return;
  }
  const arrays = openNpz(new Uint8Array(await response.arrayBuffer()));
  const read = async (name) => (await arrays.get(name)()).values;
  const inputs = new Map();
  for (const [i, port] of model.inputs.entries()) inputs.set(port.name, await read(`input${i}`));
  const outputs = await model.run(inputs, { raw: true });
  let total = 0;
  let wrong = 0;
  let samples = 0;
  for (const [i, port] of model.outputs.entries()) {
    const expected = await read(`output${i}`);
    const found = outputs[port.name];
    samples = expected.length / port.size;
    total += expected.length;
    wrong += expected.filter((code, at) => BigInt(code) !== BigInt(found[at])).length;
  }
  const all = `${counted(total, "output")} of ${counted(samples, "test")}`;
  if (wrong) setCard("bits", "bad", "Mismatch", `This GPU gets ${wrong} of the ${all} wrong.`);
  else setCard("bits", "good", "Bit-exact", `All ${all} equal the reference.`);
  await time(inputs, { raw: true });
}

function showSample() {
  const { inputs, outputs, count, bgr } = shown;
  const index = byId("sample").value - 1;
  byId("position").textContent = `Sample ${index + 1} of ${count}`;
  const given = model.inputs.filter((port) => inputs.has(port.name));
  byId("inputs").replaceChildren(
    ...given.map((port) => tensorView(port, inputs.get(port.name), index, { bgr })),
  );
  byId("outputs").replaceChildren(
    ...model.outputs.map((port) => tensorView(port, outputs[port.name], index, { ranks: true })),
  );
}

async function run(inputs, isImage = false) {
  await model.reset();
  const outputs = await model.run(inputs);
  const [{ name, size }] = model.outputs;
  const count = outputs[name].length / size;
  shown = { inputs, outputs, count, bgr: isImage && byId("bgr").checked };
  byId("pixels").hidden = !isImage;
  Object.assign(byId("sample"), { max: count, value: 1 });
  byId("chooser").hidden = count === 1;
  byId("save").hidden = false;
  showSample();
  await time(inputs);
}

function runImage() {
  const settings = {
    scaling: byId("scaling").value,
    invert: byId("invert").checked,
    bgr: byId("bgr").checked,
  };
  return run(new Map([[imagePort.name, imageValues(bitmap, imagePort, settings)]]), true);
}

async function open(file) {
  const isImage = file.type.startsWith("image/");
  let inputs;
  try {
    if (isImage && !imagePort) throw new Error("this model does not take a picture");
    if (isImage) bitmap = await createImageBitmap(file);
    else inputs = await readSamples(file, model.inputs);
  } catch (cause) {
    const reason = cause instanceof RangeError ? "it is damaged" : cause.message.replace(/\.$/, "");
    throw new Error(`${file.name} cannot be used: ${reason}.`, { cause });
  }
  await present(file.name, isImage ? runImage : () => run(inputs));
}

/** If the new input is refused, the last one stays on show under its own name. */
async function present(name, compute) {
  const label = byId("source");
  const before = label.textContent;
  label.textContent = `Running ${name}…`;
  try {
    await compute();
  } catch (error) {
    label.textContent = before;
    throw error;
  }
  label.textContent = name;
  byId("result").scrollIntoView({ block: "nearest" }); // on a phone it lies below the input
}

function randomInputs() {
  const draw = ({ name, dtype, size, range: [lo, hi] }) => {
    const round = dtype.startsWith("float") ? Number : Math.round;
    return [name, Float64Array.from({ length: size }, () => round(lo + Math.random() * (hi - lo)))];
  };
  return new Map(model.inputs.filter((port) => !port.noise).map(draw));
}

function save() {
  const lists = model.outputs.map(({ name, shape }) => {
    const values = Array.from(shown.outputs[name], String).map((x) => (isFinite(x) ? x : "null"));
    const form = JSON.stringify([shown.count, ...shape]);
    return `${JSON.stringify(name)}: {"shape": ${form}, "values": [${values}]}`;
  });
  const blob = new Blob([`{${lists.join(",\n")}}\n`], { type: "application/json" });
  const link = element("a", "");
  Object.assign(link, { href: URL.createObjectURL(blob), download: "results.json" }).click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
}

function listen() {
  const take = (file) => file && !byId("controls").disabled && enqueue(() => open(file));
  byId("file").addEventListener("change", ({ target }) => {
    take(target.files[0]);
    target.value = ""; // so that the same file can be chosen again
  });
  document.addEventListener("paste", (event) => take(event.clipboardData.files[0]));
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    event.preventDefault();
    take(event.dataTransfer.files[0]);
  });
  byId("pixels").addEventListener("change", () => enqueue(runImage));
  byId("random").addEventListener("click", () =>
    enqueue(() => present("Random values", () => run(randomInputs()))),
  );
  byId("sample").addEventListener("input", showSample);
  byId("save").addEventListener("click", save);
  byId("retry").addEventListener("click", () => location.reload());
}

function describe() {
  const needed = model.inputs.filter((port) => !port.noise);
  imagePort = needed.length === 1 && imageLayout(needed[0]) ? needed[0] : undefined;
  if (imagePort) {
    byId("scaling").value = likelyScaling(imagePort);
    byId("order").hidden = imageLayout(imagePort).channels === 1;
  }
  byId("prompt").textContent = `Choose ${imagePort ? "an image or" : "a file of"} samples`;
  byId("forms").textContent =
    needed.length === 1 ? ".npz, .npy or .csv" : ".npz, with an array for each input";
  byId("inputs").replaceChildren(...needed.map(heading));
  byId("outputs").prepend(...model.outputs.map(heading));
  const dot = `${model.hasDotProduct ? "with" : "without"} packed dot products`;
  setCard("gpu", "", model.gpu || "Ready", `Loaded, ${dot}.`);
  byId("controls").disabled = false;
}

listen();
try {
  setCard("gpu", "open", "Loading…", "Downloading the weights and compiling the kernels.");
  model = await load();
  model.lost.then(stop);
  describe();
  enqueue(checkBits);
} catch (error) {
  stop(error);
  document.body.ariaBusy = "false";
}
