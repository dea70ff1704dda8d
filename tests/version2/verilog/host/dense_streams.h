/* Turns tensors into the bytes of dense's streams, and back. For C99 or C++; link with -lm.
 *
 * Each port P below has P_ELEMENTS values a sample, in the order of its ONNX shape, and P_BYTES
 * bytes. Use dense_pack(&P, reals, bytes) and dense_unpack(&P, bytes, reals), or the
 * functions that end in _codes for integer codes. */
#ifndef dense_STREAMS_H
#define dense_STREAMS_H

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
} dense_port;

enum { dense_even, dense_single, dense_sticky };

/* x, of shape [1, 4]. */
#define dense_s_axis_x_ELEMENTS 4
#define dense_s_axis_x_BYTES 4
static const size_t dense_s_axis_x_lengths[] = {1, 4};
static const size_t dense_s_axis_x_strides[] = {4, 1};
static const dense_port dense_s_axis_x = {
    4, /* beats */
    1, /* lanes */
    8, /* element_bits */
    -128LL, /* min */
    127LL, /* max */
    0.015625, /* scale */
    0.0, /* zero_point */
    dense_single, /* rounding */
    2, /* rank */
    dense_s_axis_x_lengths, /* lengths */
    dense_s_axis_x_strides, /* strides */
};

/* y, of shape [1, 3]. */
#define dense_m_axis_y_ELEMENTS 3
#define dense_m_axis_y_BYTES 3
static const size_t dense_m_axis_y_lengths[] = {1, 3};
static const size_t dense_m_axis_y_strides[] = {3, 1};
static const dense_port dense_m_axis_y = {
    3, /* beats */
    1, /* lanes */
    8, /* element_bits */
    0LL, /* min */
    127LL, /* max */
    0.03125, /* scale */
    0.0, /* zero_point */
    dense_single, /* rounding */
    2, /* rank */
    dense_m_axis_y_lengths, /* lengths */
    dense_m_axis_y_strides, /* strides */
};

static inline int64_t dense_encode(const dense_port *port, double real) {
  double whole = floor(port->zero_point), fraction = port->zero_point - whole, code;
  if (port->rounding == dense_sticky) {
    double half = (real / port->scale + port->zero_point) / 2;
    code = floor(half) + ceil(half);
  } else if (port->rounding == dense_single) {
    code = rintf((float)real / (float)port->scale + (float)fraction) + whole;
  } else {
    code = rint(real / port->scale + fraction) + whole;
  }
  return code > (double)port->max ? port->max : code > (double)port->min ? (int64_t)code : port->min;
}

static inline double dense_decode(const dense_port *port, int64_t code) {
  return port->scale * ((double)code - port->zero_point);
}

static inline size_t dense_beat_bytes(const dense_port *port) {
  return (port->lanes * port->element_bits + 7) / 8;
}

/* Where the stream's n-th element lies in the ONNX tensor. */
static inline size_t dense_index(const dense_port *port, size_t n) {
  size_t index = 0;
  for (size_t axis = port->rank; axis-- > 0; n /= port->lengths[axis])
    index += n % port->lengths[axis] * port->strides[axis];
  return index;
}

static inline size_t dense_first_bit(const dense_port *port, size_t n) {
  return n / port->lanes * 8 * dense_beat_bytes(port) + n % port->lanes * port->element_bits;
}

/* The bytes must be zero before. */
static inline void dense_put(const dense_port *port, uint8_t *bytes, size_t n, int64_t code) {
  size_t at = dense_first_bit(port, n), size = port->element_bits;
  uint64_t bits = (uint64_t)(code > port->max ? port->max : code < port->min ? port->min : code);
  if (size < 8) bits &= (1u << size) - 1;
  for (size_t done = 0; done < size; done += 8)
    bytes[(at + done) / 8] |= (uint8_t)(bits >> done << at % 8);
}

static inline int64_t dense_get(const dense_port *port, const uint8_t *bytes, size_t n) {
  size_t at = dense_first_bit(port, n), size = port->element_bits;
  uint64_t bits = 0, top = (uint64_t)1 << (size - 1);
  for (size_t done = 0; done < size; done += 8)
    bits |= (uint64_t)(bytes[(at + done) / 8] >> at % 8) << done;
  bits &= top | (top - 1);
  return (int64_t)(port->min < 0 ? (bits ^ top) - top : bits);
}

static inline void dense_pack_codes(const dense_port *port, const int64_t *codes, uint8_t *bytes) {
  memset(bytes, 0, port->beats * dense_beat_bytes(port));
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    dense_put(port, bytes, n, codes[dense_index(port, n)]);
}

static inline void dense_pack(const dense_port *port, const float *reals, uint8_t *bytes) {
  memset(bytes, 0, port->beats * dense_beat_bytes(port));
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    dense_put(port, bytes, n, dense_encode(port, reals[dense_index(port, n)]));
}

static inline void dense_unpack_codes(const dense_port *port, const uint8_t *bytes, int64_t *codes) {
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    codes[dense_index(port, n)] = dense_get(port, bytes, n);
}

static inline void dense_unpack(const dense_port *port, const uint8_t *bytes, float *reals) {
  for (size_t n = 0; n < port->beats * port->lanes; n++)
    reals[dense_index(port, n)] = (float)dense_decode(port, dense_get(port, bytes, n));
}

#endif
