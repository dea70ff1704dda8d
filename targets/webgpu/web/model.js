// Runs this export's kernels with WebGPU. model.d.ts describes the interface.

import { ModelError, Packing, Port } from "./ports.js";

export { ModelError };

const DOT_FEATURE = "packed_4x8_integer_dot_product";
const ITERATION_STRIDE = 256;
const ERROR_FILTERS = ["validation", "out-of-memory", "internal"];
const ACCESS = { arena: "storage", weights: "read-only-storage" };
const LOSS_NOTICE_MS = 200;

export async function load({ url, device, powerPreference = "high-performance" } = {}) {
  const gpu = device ?? (await requestDevice(powerPreference));
  const model = new Model(gpu, !device);
  try {
    await model.open(await download(folderOf(url)));
  } catch (error) {
    const failure = await model.explain(error);
    model.close();
    throw failure;
  }
  return model.handle();
}

async function requestDevice(powerPreference) {
  if (!globalThis.navigator?.gpu) {
    const insecure = globalThis.isSecureContext === false;
    throw new ModelError(
      "no-webgpu",
      insecure
        ? "Browsers offer WebGPU only to pages that come over HTTPS or from localhost."
        : "This browser has no WebGPU. Try a current Chrome, Edge, Firefox or Safari.",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference });
  if (!adapter) {
    const message = "This browser knows WebGPU, but offers no GPU for it. It may be switched off.";
    throw new ModelError("no-webgpu", message);
  }
  return adapter.requestDevice().catch((cause) => {
    throw new ModelError("no-webgpu", `WebGPU gives no device: ${cause.message}`, { cause });
  });
}

function folderOf(url) {
  if (url === undefined) return import.meta.url;
  const folder = new URL(url, globalThis.document?.baseURI ?? globalThis.location?.href);
  if (!folder.pathname.endsWith("/")) folder.pathname += "/";
  return folder;
}

async function fetchFile(address, form, options) {
  try {
    const response = await fetch(address, options);
    if (!response.ok) throw new Error(`status ${response.status}`);
    return await response[form]();
  } catch (cause) {
    const message = `${address.pathname} cannot be loaded: ${cause.message}.`;
    throw new ModelError("bad-files", message, { cause });
  }
}

/** A file's digest is in its address, so that no cache mixes the files of two exports. */
async function download(folder) {
  const address = new URL("manifest.json", folder);
  const manifest = await fetchFile(address, "json", { cache: "no-cache" });
  if (manifest?.format !== "hwexport" || manifest.target !== "webgpu") {
    throw new ModelError("bad-files", `${address.pathname} is not that of a WebGPU export.`);
  }
  const read = (name, form) => {
    const path = `kernels/${name}`;
    return fetchFile(new URL(`${path}?v=${manifest.files[path]?.slice(0, 16)}`, folder), form);
  };
  const hasDot = Boolean(navigator.gpu?.wgslLanguageFeatures?.has(DOT_FEATURE));
  const kernels = async () => {
    const [plan, dot] = await Promise.all([
      read("plan.json", "json"),
      hasDot ? "" : read("dot.wgsl", "text"),
    ]);
    const names = [...new Set(plan.dispatches.map((dispatch) => dispatch.file))];
    const texts = await Promise.all(names.map((name) => read(name, "text")));
    return { plan, sources: new Map(names.map((name, i) => [name, texts[i] + dot])) };
  };
  const [weights, { plan, sources }] = await Promise.all([
    read("weights.bin", "arrayBuffer"),
    kernels(),
  ]);
  if (weights.byteLength !== plan.weights_bytes) {
    const sizes = `${weights.byteLength} bytes and not ${plan.weights_bytes}`;
    throw new ModelError("bad-files", `kernels/weights.bin has ${sizes}.`);
  }
  return { manifest, plan, weights, sources, hasDot };
}

/** The steps of each submission. A GPU's watchdog resets it if one takes too long. */
function submissionsOf({ dispatches, submission_work: limit }) {
  const submissions = [[]];
  let total = 0;
  for (let first = 0; first < dispatches.length;) {
    const { repeat } = dispatches[first];
    const stop = first + (repeat?.dispatches ?? 1);
    for (let iteration = 0; iteration < (repeat?.times ?? 1); iteration++) {
      for (let index = first; index < stop; index++) {
        if (total && total + dispatches[index].work > limit) {
          submissions.push([]);
          total = 0;
        }
        submissions.at(-1).push({ index, iteration: repeat ? iteration : null });
        total += dispatches[index].work;
      }
    }
    first = stop;
  }
  return submissions;
}

class Model {
  #buffers = [];
  #queue = Promise.resolve();
  #failure = null;

  constructor(device, ownsDevice) {
    this.device = device;
    this.ownsDevice = ownsDevice;
    this.lost = new Promise((resolve) => {
      device.lost.then(({ message }) => {
        if (this.#failure) return;
        const text = `The GPU device was lost${message ? `: ${message}` : "."}`;
        resolve((this.#failure = new ModelError("device-lost", text)));
      });
    });
  }

  /** What users get. It has only what model.d.ts lists. */
  handle() {
    const { vendor, architecture, description } = this.device.adapterInfo ?? {};
    return Object.freeze({
      inputs: this.inputs.map((port) => port.info),
      outputs: this.outputs.map((port) => port.info),
      batch: this.plan.batch,
      hasState: this.states.length > 0,
      gpu: description || [vendor, architecture].filter(Boolean).join(" "),
      hasDotProduct: this.hasDot,
      lost: this.lost,
      run: (inputs, options) => this.run(inputs, options),
      reset: () => this.#inTurn(() => this.#reset()),
      close: () => this.close(),
    });
  }

  /** A call can fail just before the device says that it is lost, and the loss is the cause. */
  async explain(error) {
    if (!(error instanceof ModelError) || error.reason === "gpu-error") {
      await Promise.race([this.lost, new Promise((done) => setTimeout(done, LOSS_NOTICE_MS))]);
    }
    if (this.#failure || error instanceof ModelError) return this.#failure ?? error;
    return new ModelError("gpu-error", `WebGPU failed: ${error.message}`, { cause: error });
  }

  /** WebGPU reports errors only to those who ask, and would otherwise give stale results. */
  async #checked(work) {
    const { device } = this;
    ERROR_FILTERS.forEach((filter) => device.pushErrorScope(filter));
    const outcome = new Promise((resolve) => resolve(work()));
    const scopes = Promise.all(ERROR_FILTERS.map(() => device.popErrorScope()));
    const [errors, result] = await Promise.allSettled([scopes, outcome]);
    const error = errors.value?.find(Boolean);
    if (error) throw new ModelError("gpu-error", `WebGPU failed: ${error.message}`);
    if (result.status === "rejected") throw result.reason;
    return result.value;
  }

  #inTurn(work) {
    const result = this.#queue.then(async () => {
      try {
        if (this.#failure) throw this.#failure;
        return await work();
      } catch (error) {
        throw await this.explain(error);
      }
    });
    this.#queue = result.catch(() => {});
    return result;
  }

  #buffer(size, ...uses) {
    const usage = uses.reduce((flags, use) => flags | GPUBufferUsage[use], 0);
    this.#buffers.push(this.device.createBuffer({ size, usage }));
    return this.#buffers.at(-1);
  }

  async open({ manifest, plan, weights, sources, hasDot }) {
    this.plan = plan;
    this.hasDot = hasDot;
    this.submissions = submissionsOf(plan);
    this.inputs = manifest.inputs.map((entry) => new Port(entry, plan.batch));
    this.outputs = manifest.outputs.map((entry) => new Port(entry, plan.batch));
    await this.#checked(() => this.#createBuffers(weights));
    this.pipelines = await this.#checked(() => this.#createPipelines(sources));
    if (this.#failure) throw this.#failure;
    this.#reset();
  }

  #createBuffers(weights) {
    const { plan } = this;
    this.arena = this.#buffer(plan.arena_bytes, "STORAGE", "COPY_SRC", "COPY_DST");
    this.weights = this.#buffer(plan.weights_bytes, "STORAGE", "COPY_DST");
    this.device.queue.writeBuffer(this.weights, 0, weights);
    // Outputs may share a tensor, so each place is read once. 64-bit codes must be aligned.
    this.results = new Map();
    let size = 0;
    for (const { offset, packing } of this.outputs) {
      if (this.results.has(offset)) continue;
      this.results.set(offset, { start: size, bytes: packing.bytes });
      size += 8 * Math.ceil(packing.bytes / 8);
    }
    this.readback = this.#buffer(size, "MAP_READ", "COPY_DST");
    // WebGPU cannot copy within a buffer, so each state waits in one of its own.
    this.states = plan.states.map(({ initial, input, output }) => {
      const codes = new Packing(input.packing).filled(initial);
      const buffer = this.#buffer(codes.byteLength, "COPY_SRC", "COPY_DST");
      return { codes, buffer, input: 4 * input.offset_words, output: 4 * output.offset_words };
    });
  }

  #bindGroup(slots) {
    const visibility = GPUShaderStage.COMPUTE;
    const layout = this.device.createBindGroupLayout({
      entries: slots.map(({ kind }, binding) => ({ binding, visibility, buffer: kind })),
    });
    const entries = slots.map(({ resource }, binding) => ({ binding, resource }));
    return { layout, group: this.device.createBindGroup({ layout, entries }) };
  }

  /** WebGPU has no push constants, so a repeated dispatch reads its iteration from a list. */
  #iterationGroup() {
    const count = this.plan.dispatches.reduce((n, x) => Math.max(n, x.repeat?.times ?? 1), 1);
    const words = ITERATION_STRIDE / 4;
    const numbers = new Uint32Array(count * words).map((_, i) => i / words);
    const buffer = this.#buffer(numbers.byteLength, "UNIFORM", "COPY_DST");
    this.device.queue.writeBuffer(buffer, 0, numbers);
    const kind = { type: "uniform", hasDynamicOffset: true };
    return this.#bindGroup([{ kind, resource: { buffer, size: 16 } }]);
  }

  #createPipelines(sources) {
    const { device } = this;
    this.iterations = this.#iterationGroup();
    const steps = this.submissions.flat().filter((step) => step.iteration !== null);
    const repeated = new Set(steps.map((step) => step.index));
    const pipelines = this.plan.dispatches.map(async ({ file, bindings, groups }, index) => {
      const { layout, group } = this.#bindGroup(
        bindings.map(({ buffer, offset, bytes }) => ({
          kind: { type: ACCESS[buffer] },
          resource: { buffer: this[buffer], offset, size: bytes },
        })),
      );
      const bindGroupLayouts = repeated.has(index) ? [layout, this.iterations.layout] : [layout];
      const module = device.createShaderModule({ label: file, code: sources.get(file) });
      const pipeline = await device.createComputePipelineAsync({
        layout: device.createPipelineLayout({ bindGroupLayouts }),
        compute: { module, entryPoint: "main" },
      });
      return { pipeline, group, groups };
    });
    return Promise.all(pipelines);
  }

  #reset() {
    for (const { buffer, codes } of this.states) this.device.queue.writeBuffer(buffer, 0, codes);
  }

  #submit(batch) {
    const { device, arena } = this;
    this.inputs.forEach((port, i) => device.queue.writeBuffer(arena, port.offset, batch[i]));
    let encoder = device.createCommandEncoder();
    for (const { buffer, input } of this.states) {
      encoder.copyBufferToBuffer(buffer, 0, arena, input, buffer.size);
    }
    for (const steps of this.submissions) {
      if (steps !== this.submissions[0]) {
        device.queue.submit([encoder.finish()]);
        encoder = device.createCommandEncoder();
      }
      const pass = encoder.beginComputePass();
      for (const { index, iteration } of steps) {
        const { pipeline, group, groups } = this.pipelines[index];
        pass.setPipeline(pipeline);
        pass.setBindGroup(0, group);
        if (iteration !== null) {
          pass.setBindGroup(1, this.iterations.group, [iteration * ITERATION_STRIDE]);
        }
        pass.dispatchWorkgroups(...groups);
      }
      pass.end();
    }
    for (const { buffer, output } of this.states) {
      encoder.copyBufferToBuffer(arena, output, buffer, 0, buffer.size);
    }
    for (const [offset, { start, bytes }] of this.results) {
      encoder.copyBufferToBuffer(arena, offset, this.readback, start, bytes);
    }
    device.queue.submit([encoder.finish()]);
  }

  /** The array that was given for each input, if any, and the number of samples. */
  #given(inputs) {
    const needed = this.inputs.filter((port) => !port.info.noise);
    let named = inputs instanceof Map ? inputs : new Map();
    if (Array.isArray(inputs) || ArrayBuffer.isView(inputs)) {
      if (needed.length === 1) named.set(needed[0].info.name, inputs);
    } else if (named !== inputs) {
      named = new Map(Object.entries(inputs ?? {}));
    }
    let count;
    const arrays = this.inputs.map((port) => {
      const values = named.get(port.info.name);
      if (values === undefined && port.info.noise) return undefined;
      if (values === undefined) port.refuse("is missing. Give an array for each input, by name");
      const samples = values?.length / port.size;
      if (!values?.slice || !Number.isInteger(samples) || samples < 1) {
        port.refuse(`needs a flat array of ${port.size} values for each sample`);
      }
      count ??= samples;
      if (samples !== count) port.refuse(`has ${samples} samples, and another input ${count}`);
      return values;
    });
    return { arrays, count: count ?? 1 };
  }

  async run(inputs, { raw = false } = {}) {
    const { arrays, count } = this.#given(inputs);
    const { batch } = this.plan;
    // All is packed at once, so that bad input changes no state and the arrays are free again.
    const packers = this.inputs.map((port, i) => {
      const values = arrays[i] ?? port.noise(count);
      return (first) => port.pack(values, first, raw && arrays[i] !== undefined);
    });
    const batches = Array.from({ length: Math.ceil(count / batch) }, (_, number) =>
      packers.map((pack) => pack(number * batch)),
    );
    return this.#inTurn(async () => {
      const results = this.outputs.map((port) => port.results(count, raw));
      for (const [number, codes] of batches.entries()) {
        try {
          await this.#checked(() => {
            this.#submit(codes);
            return this.readback.mapAsync(GPUMapMode.READ);
          });
          const bytes = this.readback.getMappedRange();
          this.outputs.forEach((port, i) => {
            const { start } = this.results.get(port.offset);
            port.unpack(bytes, start, results[i], number * batch, raw);
          });
        } finally {
          this.readback.unmap();
        }
      }
      if (this.#failure) throw this.#failure;
      return Object.fromEntries(this.outputs.map((port, i) => [port.info.name, results[i]]));
    });
  }

  close() {
    this.#failure ??= new ModelError("closed", "The model is closed.");
    this.#buffers.splice(0).forEach((buffer) => buffer.destroy());
    if (this.ownsDevice) this.device.destroy();
  }
}
