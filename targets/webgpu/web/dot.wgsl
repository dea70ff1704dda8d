
// Stands in for the built-in function. A host appends this file to each kernel if the language
// feature packed_4x8_integer_dot_product is missing.
fn dot4I8Packed(a: u32, b: u32) -> i32 {
  let to_top = vec4u(24u, 16u, 8u, 0u);
  let x = vec4i(vec4u(a) << to_top) >> vec4u(24u);
  let y = vec4i(vec4u(b) << to_top) >> vec4u(24u);
  return dot(x, y);
}
