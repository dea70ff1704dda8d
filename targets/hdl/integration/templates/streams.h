/* Turns tensors into the bytes of @@top's streams, and back. For C99 or C++; link with -lm.
 *
 * Each port P below has P_ELEMENTS values a sample, in the order of its ONNX shape, and P_BYTES
 * bytes. Use @@{top}_pack(&P, reals, bytes) and @@{top}_unpack(&P, bytes, reals), or the
 * functions that end in _codes for integer codes. */
#ifndef @@{top}_STREAMS_H
#define @@{top}_STREAMS_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

typedef struct {
  size_t beats, lanes, element_bits;
  int64_t min, max;
  double scale, zero_point;
  int rounding;
  size_t rank;
  const size_t *lengths, *strides; /* of the ONNX tensor's axes, in the stream's order */
  size_t scale_count; /* if not zero, `scale` is NaN, and `scales` repeat along the stream */
  const double *scales;
} @@{top}_port;

enum { @@{top}_even, @@{top}_single, @@{top}_sticky };

@@ports
/* The port as the stream's n-th element has it, with one scale. */
static inline @@{top}_port @@{top}_at(const @@{top}_port *port, size_t n) {
  @@{top}_port one = *port;
  if (port->scale_count) one.scale = port->scales[n % port->scale_count];
  return one;
}

static inline int64_t @@{top}_encode(const @@{top}_port *port, double real) {
  double whole = floor(port->zero_point), fraction = port->zero_point - whole, code;
  if (port->rounding == @@{top}_sticky) {
    double half = (real / port->scale + port->zero_point) / 2;
    code = floor(half) + ceil(half);
  } else if (port->rounding == @@{top}_single) {
    code = rintf((float)real / (float)port->scale + (float)fraction) + whole;
  } else {
    code = rint(real / port->scale + fraction) + whole;
  }
  return code > (double)port->max ? port->max : code > (double)port->min ? (int64_t)code : port->min;
}

static inline double @@{top}_decode(const @@{top}_port *port, int64_t code) {
  return port->scale * ((double)code - port->zero_point);
}

static inline size_t @@{top}_beat_bytes(const @@{top}_port *port) {
  return (port->lanes * port->element_bits + 7) / 8;
}

/* Where the stream's n-th element lies in the ONNX tensor. */
static inline size_t @@{top}_index(const @@{top}_port *port, size_t n) {
  size_t index = 0;
  for (size_t axis = port->rank; axis-- > 0; n /= port->lengths[axis])
    index += n % port->lengths[axis] * port->strides[axis];
  return index;
}

static inline size_t @@{top}_first_bit(const @@{top}_port *port, size_t n) {
  return n / port->lanes * 8 * @@{top}_beat_bytes(port) + n % port->lanes * port->element_bits;
}

/* The bytes must be zero before. */
static inline void @@{top}_put(const @@{top}_port *port, uint8_t *bytes, size_t n, int64_t code) {
  size_t at = @@{top}_first_bit(port, n), size = port->element_bits;
  uint64_t bits = (uint64_t)(code > port->max ? port->max : code < port->min ? port->min : code);
  if (size < 8) bits &= (1u << size) - 1;
  for (size_t done = 0; done < size; done += 8)
    bytes[(at + done) / 8] |= (uint8_t)(bits >> done << at % 8);
}

static inline int64_t @@{top}_get(const @@{top}_port *port, const uint8_t *bytes, size_t n) {
  size_t at = @@{top}_first_bit(port, n), size = port->element_bits;
  uint64_t bits = 0, top = (uint64_t)1 << (size - 1);
  for (size_t done = 0; done < size; done += 8)
    bits |= (uint64_t)(bytes[(at + done) / 8] >> at % 8) << done;
  bits &= top | (top - 1);
  return (int64_t)(port->min < 0 ? (bits ^ top) - top : bits);
}

static inline void @@{top}_pack_codes(const @@{top}_port *port, const int64_t *codes, uint8_t *bytes) {
  memset(bytes, 0, port->beats * @@{top}_beat_bytes(port));
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    @@{top}_put(port, bytes, n, codes[@@{top}_index(port, n)]);
}

static inline void @@{top}_pack(const @@{top}_port *port, const float *reals, uint8_t *bytes) {
  memset(bytes, 0, port->beats * @@{top}_beat_bytes(port));
  for (size_t n = 0; n < port->beats * port->lanes; n++) {
    @@{top}_port one = @@{top}_at(port, n);
    @@{top}_put(port, bytes, n, @@{top}_encode(&one, reals[@@{top}_index(port, n)]));
  }
}

static inline void @@{top}_unpack_codes(const @@{top}_port *port, const uint8_t *bytes, int64_t *codes) {
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    codes[@@{top}_index(port, n)] = @@{top}_get(port, bytes, n);
}

static inline void @@{top}_unpack(const @@{top}_port *port, const uint8_t *bytes, float *reals) {
  for (size_t n = 0; n < port->beats * port->lanes; n++) {
    @@{top}_port one = @@{top}_at(port, n);
    reals[@@{top}_index(port, n)] = (float)@@{top}_decode(&one, @@{top}_get(port, bytes, n));
  }
}

#endif
