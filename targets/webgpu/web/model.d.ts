/** Values in row-major order. Samples follow each other. */
export type InputValues =
  OutputValues | Uint8ClampedArray | readonly number[] | readonly bigint[] | readonly boolean[];

/** The array for the ONNX type. float16 comes in a Float32Array, and bool in a Uint8Array. */
export type OutputValues =
  | Float32Array
  | Float64Array
  | Int8Array
  | Uint8Array
  | Int16Array
  | Uint16Array
  | Int32Array
  | Uint32Array
  | BigInt64Array
  | BigUint64Array;

export interface Port {
  /** The name, the type (such as "float32") and the shape, as in the ONNX model. */
  readonly name: string;
  readonly dtype: string;
  readonly shape: readonly number[];
  /** The elements of one sample. */
  readonly size: number;
  /** The least and the greatest real value that the port can hold. */
  readonly range: readonly [number, number];
  /** Set for an input of random numbers. If you leave it out, `run` draws them. */
  readonly noise?: "uniform" | "normal";
}

export interface Model {
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  /** The samples that the GPU computes at once. `run` takes any number. */
  readonly batch: number;
  /** Whether a result depends on the samples since the last `reset`. */
  readonly hasState: boolean;
  /** What the browser says of the GPU. It can be empty. */
  readonly gpu: string;
  /** Whether the browser has `dot4I8Packed`. The bits are the same without it. */
  readonly hasDotProduct: boolean;
  /** Resolves if the device is lost before `close`. Call `load` again to go on. */
  readonly lost: Promise<ModelError>;

  /**
   * Compute the outputs, by name. A model with one input also takes a bare array.
   * With `raw`, both sides are integer codes, still in the ONNX shapes.
   * Calls run in order, and the inputs may be changed as soon as the call returns.
   */
  run(
    inputs: InputValues | Readonly<Record<string, InputValues>> | ReadonlyMap<string, InputValues>,
    options?: { raw?: boolean },
  ): Promise<Record<string, OutputValues>>;
  /** Return the state to its start, after the calls that are under way. */
  reset(): Promise<void>;
  /** Free the buffers, and the device unless it is yours. */
  close(): void;
}

export interface LoadOptions {
  /** The folder with manifest.json and kernels/. The default is that of this module. */
  url?: string | URL;
  /** A GPUDevice of your own. It needs no feature, and only the default limits. */
  device?: object;
  /** Otherwise, the adapter to ask for. The default is "high-performance". */
  powerPreference?: "low-power" | "high-performance";
}

/** Download the kernels and the weights, and compile them. */
export function load(options?: LoadOptions): Promise<Model>;

/** `load`, `run` and `reset` reject with this. Its message can be shown to a visitor. */
export class ModelError extends Error {
  private constructor();
  readonly reason: "no-webgpu" | "device-lost" | "gpu-error" | "bad-files" | "bad-input" | "closed";
}
