/* The packed weights and tables of {{ name }}, as little-endian words. Made by hwexport. */

#include <stdint.h>

#ifdef __cplusplus
extern "C" const uint64_t {{ name }}_weights[{{ weights_bytes // 8 }}];
#else
extern const uint64_t {{ name }}_weights[{{ weights_bytes // 8 }}];
#endif

#ifdef __GNUC__ /* on x86-64, other files take any array to be aligned to 16 */
__attribute__((aligned({{ [alignment, 16] | max }})))
#endif
const uint64_t {{ name }}_weights[{{ weights_bytes // 8 }}] = {
{{ words }}
};
