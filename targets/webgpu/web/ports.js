// Converts between a port's real values in ONNX order and its packed integer codes.
// Every step rounds as hwexport's NumPy reference does, so the results have its bits.

/** A failure that the caller can act on. model.d.ts lists the values of `reason`. */
export class ModelError extends Error {
  constructor(reason, message, options) {
    super(message, options);
    this.name = "ModelError";
    this.reason = reason;
  }
}

const CODE_ARRAYS = {
  8: [Uint8Array, Int8Array],
  16: [Uint16Array, Int16Array],
  32: [Uint32Array, Int32Array],
  64: [BigUint64Array, BigInt64Array],
};
const INTEGER_ARRAYS = {
  int8: Int8Array,
  uint8: Uint8Array,
  int16: Int16Array,
  uint16: Uint16Array,
  int32: Int32Array,
  uint32: Uint32Array,
  int64: BigInt64Array,
  uint64: BigUint64Array,
};
const LARGEST_HALF = 65504;
/** Doubles near this have no bits after the point, so adding it rounds. */
const NO_FRACTION = 1.5 * 2 ** 52;

/** The nearest integer. A tie goes to the even one. */
function rint(x) {
  if (Math.abs(x) < 2 ** 51) return x + NO_FRACTION - NO_FRACTION;
  return Number.isInteger(x) ? x : 2 * Math.round(x / 2); // only halves are left up here
}

/** The nearest float16. Not every browser has Math.f16round. */
function roundToHalf(x) {
  const step = 2 ** (Math.max(Math.floor(Math.log2(Math.abs(x))), -14) - 10);
  const rounded = Math.sign(x) * rint(Math.abs(x) / step) * step;
  return Math.abs(rounded) > LARGEST_HALF ? rounded * Infinity : rounded;
}

const asNumber = (x) => (["number", "bigint", "boolean"].includes(typeof x) ? Number(x) : NaN);

/** Clamp the codes, and put each in its place. */
function scatter(numbers, min, max, places, codes) {
  for (let i = 0; i < numbers.length; i++) {
    if (numbers[i] < min) numbers[i] = min;
    if (numbers[i] > max) numbers[i] = max;
  }
  const clamped = codes instanceof BigInt64Array ? Array.from(numbers, BigInt) : numbers;
  for (let i = 0; i < clamped.length; i++) codes[places[i]] = clamped[i];
}

function drawNoise(kind) {
  if (kind === "uniform") return Math.random();
  return Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
}

/** For each element in ONNX order, its index once the axes are put in the order `layout`. */
function arrangedIndices(shape, layout) {
  const strides = [];
  let size = 1;
  for (const axis of [...layout].reverse()) {
    strides[axis] = size;
    size *= shape[axis];
  }
  const indices = new Int32Array(size);
  let filled = 1;
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    for (let i = filled; i < filled * shape[axis]; i++) {
      indices[i] = indices[i - filled] + strides[axis];
    }
    filled *= shape[axis];
  }
  return indices;
}

/** The place of an element in the arena, and the bytes that a packing takes. */
export class Packing {
  constructor({ rows, channels, bits, signed, interleaved }) {
    Object.assign(this, { rows, channels, bits, interleaved });
    this.lanes = Math.max(32 / bits, 1);
    this.planes = Math.ceil(channels / this.lanes);
    this.length = rows * this.planes * this.lanes;
    this.bytes = (this.length * bits) / 8;
    this.Codes = CODE_ARRAYS[bits][Number(signed)];
  }

  place(index) {
    const row = Math.floor(index / this.channels);
    const channel = index % this.channels;
    const plane = Math.floor(channel / this.lanes);
    const cell = this.interleaved ? row * this.planes + plane : plane * this.rows + row;
    return cell * this.lanes + (channel % this.lanes);
  }

  filled(code) {
    return new this.Codes(this.length).fill(this.bits === 64 ? BigInt(code) : code);
  }
}

/** An input or an output. `entry` is from manifest.json. */
export class Port {
  #entry;
  #places;
  #scales;
  #numbers;

  constructor(entry, batch) {
    const indices = arrangedIndices(entry.shape, entry.layout);
    const size = indices.length;
    const scales = [entry.scale].flat();
    this.#entry = entry;
    this.size = size;
    this.offset = 4 * entry.packing.offset_words;
    this.packing = new Packing(entry.packing);
    this.#places = new Int32Array(batch * size).map((_, i) =>
      this.packing.place(i - (i % size) + indices[i % size]),
    );
    this.#scales = new Float64Array(size).map((_, i) => scales[indices[i] % scales.length]);
    const largest = scales.reduce((a, b) => Math.max(a, b));
    const range = [entry.min, entry.max].map((code) => largest * (code - entry.zero_point));
    const { name, dtype, shape, noise } = entry;
    this.info = Object.freeze({ name, dtype, shape, size, range, noise });
  }

  /** Whether the codes are the values themselves. */
  get #isExact() {
    const { dtype, scale, zero_point: zero } = this.#entry;
    return !dtype.startsWith("float") && scale === 1 && zero === 0;
  }

  refuse(cause) {
    throw new ModelError("bad-input", `Input ${JSON.stringify(this.#entry.name)} ${cause}.`);
  }

  noise(count) {
    return Float64Array.from({ length: count * this.size }, () => drawNoise(this.#entry.noise));
  }

  /** A sample as doubles, once it is known to be usable. */
  #checked(sample, raw) {
    const { min, max } = this.#entry;
    const areCodes = raw || this.#isExact;
    const numbers = (this.#numbers ??= new Float64Array(this.size));
    const isTyped = ArrayBuffer.isView(sample) && typeof sample[0] === "number";
    numbers.set(isTyped ? sample : Array.from(sample, asNumber));
    for (let i = 0; i < numbers.length; i++) {
      const x = numbers[i];
      if (!Number.isFinite(x)) this.refuse(`holds ${sample[i]}, which is not a finite number`);
      if (areCodes && !(Number.isInteger(x) && x >= min && x <= max)) {
        this.refuse(`holds ${x}, and takes whole numbers from ${min} to ${max}`);
      }
    }
    return numbers;
  }

  /** Replace real values by their codes, which are not yet clamped. */
  #quantize(x) {
    const { dtype, rounding, zero_point: zero } = this.#entry;
    const scales = this.#scales;
    const whole = Math.floor(zero);
    const fraction = zero - whole;
    if (rounding === "sticky") {
      for (let i = 0; i < x.length; i++) {
        const half = (x[i] / scales[i] + zero) / 2;
        x[i] = Math.floor(half) + Math.ceil(half);
      }
    } else if (["float16", "float32"].includes(dtype) && this.packing.bits <= 16) {
      for (let i = 0; i < x.length; i++) {
        const quotient = Math.fround(Math.fround(x[i]) / Math.fround(scales[i]));
        const rounded = rint(Math.fround(quotient + Math.fround(fraction)));
        x[i] = Math.fround(rounded + Math.fround(whole));
      }
    } else {
      for (let i = 0; i < x.length; i++) x[i] = rint(x[i] / scales[i] + fraction) + whole;
    }
  }

  /** The packed codes of one batch, from the sample `first` on. The last sample fills it up. */
  pack(values, first, raw) {
    const { min, max } = this.#entry;
    const { size } = this;
    const places = this.#places;
    const codes = new this.packing.Codes(this.packing.length);
    for (let slot = 0; slot < places.length; slot += size) {
      const start = Math.min(first * size + slot, values.length - size);
      const sample = values.subarray?.(start, start + size) ?? values.slice(start, start + size);
      const numbers = this.#checked(sample, raw);
      if (!raw) this.#quantize(numbers);
      scatter(numbers, min, max, places.subarray(slot), codes);
    }
    return codes;
  }

  /** The array type of the results, and a function from a code and its scale to an element. */
  #dequantizer(raw) {
    const { dtype, zero_point: zero } = this.#entry;
    const real = (code, scale) => (Number(code) - zero) * scale;
    if (raw) return [this.packing.Codes, (code) => code];
    if (dtype === "float16") return [Float32Array, (code, scale) => roundToHalf(real(code, scale))];
    if (dtype.startsWith("float")) return [dtype === "float32" ? Float32Array : Float64Array, real];
    const whole = this.#isExact ? (code) => code : (code, scale) => rint(real(code, scale));
    if (dtype === "bool") return [Uint8Array, (code, scale) => Number(Boolean(whole(code, scale)))];
    const Values = INTEGER_ARRAYS[dtype];
    const bits = 8 * Values.BYTES_PER_ELEMENT;
    const convert = bits === 64 ? BigInt : Number;
    const lowest = dtype.startsWith("u") ? 0n : -(1n << BigInt(bits - 1));
    const lo = convert(lowest);
    const hi = convert(lowest + (1n << BigInt(bits)) - 1n);
    const saturate = (x) => (x < lo ? lo : x > hi ? hi : convert(x));
    return [Values, (code, scale) => saturate(whole(code, scale))];
  }

  results(count, raw) {
    const [Values] = this.#dequantizer(raw);
    return new Values(count * this.size);
  }

  /** Read a batch, which lies at `offset` of the ArrayBuffer, into `results` from `first` on. */
  unpack(buffer, offset, results, first, raw) {
    const codes = new this.packing.Codes(buffer, offset, this.packing.length);
    const [, dequantize] = this.#dequantizer(raw);
    const start = first * this.size;
    const count = Math.min(this.#places.length, results.length - start);
    for (let i = 0; i < count; i++) {
      results[start + i] = dequantize(codes[this.#places[i]], this.#scales[i % this.size]);
    }
  }
}
