// Reads a file of samples: .npz, .npy, or text with one sample a row.

const ZIP_END = 0x06054b50;
const ZIP64_MARK = 0xffffffff;
const READERS = {
  b1: "getUint8",
  i1: "getInt8",
  u1: "getUint8",
  i2: "getInt16",
  u2: "getUint16",
  i4: "getInt32",
  u4: "getUint32",
  i8: "getBigInt64",
  u8: "getBigUint64",
  f2: "getUint16",
  f4: "getFloat32",
  f8: "getFloat64",
};
const NUMBER = /^[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?$/i;
/** A spreadsheet's #N/A or #DIV/0! is no comment. */
const COMMENT = /#(?!N\/A|[A-Z/0]+[!?]).*/;

const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const startsWith = (bytes, text) => [...text].every((c, i) => bytes[i] === c.charCodeAt(0));
const viewOf = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);

function fromHalf(bits) {
  const exponent = (bits >> 10) & 31;
  const fraction = bits & 1023;
  const sign = bits >> 15 ? -1 : 1;
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24);
}

/** The column-major index of the element whose row-major index is `index`. */
function columnMajor(index, shape) {
  let rest = index;
  let found = 0;
  for (let axis = shape.length - 1; axis >= 0; axis--) {
    found = found * shape[axis] + (rest % shape[axis]);
    rest = Math.floor(rest / shape[axis]);
  }
  return found;
}

function parseNpy(bytes) {
  const view = viewOf(bytes);
  const start = bytes[6] === 1 ? 10 + view.getUint16(8, true) : 12 + view.getUint32(8, true);
  const header = new TextDecoder().decode(bytes.subarray(0, start));
  const [, order, type] = header.match(/'descr': *'([<>|=])(\w+)'/) ?? [];
  if (!Object.hasOwn(READERS, type)) throw new Error("it holds an array that is not of numbers");
  const lengths = header.match(/'shape': *\(([^)]*)\)/)?.[1] ?? "";
  const shape = (lengths.match(/\d+/g) ?? []).map(Number);
  const width = Number(type[1]);
  if (start + width * product(shape) > bytes.length) throw new Error("it is cut short");
  const isColumnMajor = /'fortran_order': *True/.test(header);
  const Values = { i8: BigInt64Array, u8: BigUint64Array, f8: Float64Array }[type];
  const values = new (Values ?? (/[iu]4/.test(type) ? Float64Array : Float32Array))(product(shape));
  const read = view[READERS[type]].bind(view);
  for (let i = 0; i < values.length; i++) {
    const x = read(start + width * (isColumnMajor ? columnMajor(i, shape) : i), order !== ">");
    values[i] = type === "f2" ? fromHalf(x) : x;
  }
  return { shape, values };
}

async function inflate(bytes) {
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate-raw"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

/** For each array of an .npz file, a function that reads it. Unused arrays may hold anything. */
export function openNpz(bytes) {
  const view = viewOf(bytes);
  const short = (at) => view.getUint16(at, true);
  const long = (at) => view.getUint32(at, true);
  let end = bytes.length - 22;
  while (end >= 0 && long(end) !== ZIP_END) end--;
  if (end < 0) throw new Error("it is cut short");
  const arrays = new Map();
  for (let entry = long(end + 16), left = short(end + 10); left; left--) {
    const name = new TextDecoder().decode(
      bytes.subarray(entry + 46).subarray(0, short(entry + 28)),
    );
    const isDeflated = short(entry + 10) !== 0;
    const size = long(entry + 20);
    const local = long(entry + 42);
    if (size === ZIP64_MARK || local === ZIP64_MARK) throw new Error("it is too large");
    const data = bytes
      .subarray(local + 30 + short(local + 26) + short(local + 28))
      .subarray(0, size);
    arrays.set(name.replace(/\.npy$/, ""), async () =>
      parseNpy(isDeflated ? await inflate(data) : data),
    );
    entry += 46 + short(entry + 28) + short(entry + 30) + short(entry + 32);
  }
  return arrays;
}

function decodeText(bytes) {
  const utf16 = { "255,254": "utf-16le", "254,255": "utf-16be" }[bytes.subarray(0, 2).join()];
  return new TextDecoder(utf16 ?? "utf-8").decode(bytes);
}

/** Where semicolons or tabs part the values, a comma is a decimal mark. Headers are skipped. */
function parseRows(text, size) {
  const lines = text.split(/\r\n|\r|\n/).map((line) => line.replace(COMMENT, ""));
  const last = lines.findLast((line) => /\d/.test(line)) ?? "";
  const separator = [";", "\t", ","].find((mark) => last.includes(mark)) ?? /\s+/;
  const cellsOf = (line) => line.split(separator).map((x) => x.replaceAll('"', "").trim());
  const table = lines.map((line) => cellsOf(typeof separator === "string" ? line : line.trim()));
  // Empty columns around the table are dropped. An empty cell within it is a missing value.
  const firsts = table.map((row) => row.findIndex(Boolean)).filter((at) => at >= 0);
  const margin = firsts.reduce((a, b) => Math.min(a, b), Infinity);
  const rows = table.map((row) => row.slice(margin, row.findLastIndex(Boolean) + 1));
  const marked = rows.flat().filter((cell) => /^[-+]?\d*,\d+$/.test(cell));
  if (marked.length && marked.every((cell) => /^[-+]?[1-9]\d{0,2},\d{3}$/.test(cell))) {
    throw new Error(`the comma in ${marked[0]} could be a decimal mark or group thousands`);
  }
  const hasFractions = marked.length > 0 || lines.some((line) => line.includes("."));
  const values = [];
  rows.forEach((row, index) => {
    const cells = row.map((cell) => cell.replace(",", "."));
    const word = cells.find((cell) => !NUMBER.test(cell));
    // pandas numbers the columns that have no name.
    const countsColumns = size > 1 && hasFractions && cells.every((cell, i) => cell === String(i));
    const isHeader = countsColumns || !cells.some((cell) => NUMBER.test(cell));
    if (!cells.length || (isHeader && !values.length)) return;
    if (word === "") throw new Error(`row ${index + 1} has an empty cell`);
    if (word) throw new Error(`row ${index + 1} has "${word.slice(0, 20)}", which is not a number`);
    if (cells.length !== size) {
      throw new Error(`row ${index + 1} has ${cells.length} values, and a sample has ${size}`);
    }
    for (const cell of cells) values.push(Number(cell));
  });
  if (!values.length) throw new Error("it is neither an .npz or .npy file, nor rows of numbers");
  return Float64Array.from(values);
}

/** Axes of length 1 do not matter. Other axes in another order would give nonsense. */
function checkedValues({ shape, values }, port) {
  const long = (lengths) => lengths.filter((n) => n !== 1).join();
  const fits = (lengths) => [long(port.shape), long([port.size])].includes(long(lengths));
  if (!fits(shape) && !fits(shape.slice(1))) {
    const wanted = `${JSON.stringify(port.name)} takes samples of ${port.shape.join("×")}`;
    throw new Error(`it has an array of ${shape.join("×")}, and ${wanted}`);
  }
  return values;
}

/** The values for each of the model's inputs, by name. */
export async function readSamples(file, ports) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const needed = ports.filter((port) => !port.noise);
  if (!startsWith(bytes, "PK")) {
    if (needed.length !== 1)
      throw new Error("this model needs an .npz with an array for each input");
    const [port] = needed;
    const values = startsWith(bytes, "\x93NUMPY")
      ? checkedValues(parseNpy(bytes), port)
      : parseRows(decodeText(bytes), port.size);
    return new Map([[port.name, values]]);
  }
  const arrays = openNpz(bytes);
  const only = arrays.size === 1 && needed.length === 1 ? [...arrays.values()][0] : undefined;
  const found = new Map();
  for (const port of ports) {
    const read = arrays.get(port.name) ?? (port.noise ? undefined : only);
    if (read) found.set(port.name, checkedValues(await read(), port));
    else if (!port.noise) throw new Error(`it has no array named ${JSON.stringify(port.name)}`);
  }
  return found;
}
