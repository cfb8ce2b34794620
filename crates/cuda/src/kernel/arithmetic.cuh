// The element type T, its accumulator A, and the operator. They give the bits of the host's kernels,
// apart from which NaN a NaN is. ELEMENT, ACCUMULATOR and OPERATOR come from the command line.

template <typename To, typename From>
__device__ __forceinline__ To same_bits(const From &from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct f16 {
  u16 bits;
  f16() = default;
  __device__ explicit f16(float value) : bits(float_to_half(value)) {}
  __device__ explicit operator float() const { return half_to_float(bits); }
};

struct bf16 {
  u16 bits;
  bf16() = default;
  __device__ explicit bf16(float value) {
#if __CUDA_ARCH__ >= 800
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
    const u32 wide = same_bits<u32>(value);
    bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
  }
  __device__ explicit operator float() const { return same_bits<float>(u32(bits) << 16); }
};

// SPECIAL is the least magnitude that is not finite: E4M3's NaN, or E5M2's infinity.
template <u32 MANTISSA, u32 BIAS, u32 LARGEST, u32 SPECIAL>
struct fp8 {
  static constexpr u32 DROPPED = 23 - MANTISSA, NOT_A_NUMBER = 0x7f, INFINITE = 0x7f800000;
  u8 bits;
  fp8() = default;
  __device__ explicit fp8(float value) {
    const u32 wide = same_bits<u32>(value), magnitude = wide & 0x7fffffff;
    const u32 size = min(magnitude, same_bits<u32>(float(LARGEST)));
    // The last bit of the ruler is worth the format's least step.
    const u32 ruler = (127 + 24 - BIAS - MANTISSA) << 23;
    const u32 subnormal = same_bits<u32>(same_bits<float>(size) + same_bits<float>(ruler)) - ruler;
    const u32 normal = ((size + (1 << (DROPPED - 1)) - 1 + (size >> DROPPED & 1)) >> DROPPED) - ((127 - BIAS) << MANTISSA);
    u32 number = size < (128 - BIAS) << 23 ? subnormal : normal;
    if (magnitude == INFINITE && SPECIAL != NOT_A_NUMBER) number = SPECIAL;
    bits = (wide >> 24 & 0x80) | (magnitude > INFINITE ? NOT_A_NUMBER : number);
  }
  __device__ explicit operator float() const {
    const u32 size = bits & 0x7f, half = (bits & 0x80) << 8 | size << (10 - MANTISSA);
    return half_to_float(size == NOT_A_NUMBER ? 0x7fff : half) * float(1 << (15 - BIAS));
  }
};

typedef fp8<3, 7, 448, 0x7f> f8e4m3;
typedef fp8<2, 15, 57344, 0x7c> f8e5m2;
typedef ELEMENT T;
typedef ACCUMULATOR A;

enum class Op { Sum, Prod, Min, Max, Avg, And, Or, Xor };
constexpr Op OP = Op::OPERATOR;

// The two selections differ only for a NaN or for zeros of both signs. Joining their bits then gives a NaN, or -0.
template <typename Bits, typename F>
__device__ __forceinline__ F least_float(F a, F b) {
  return same_bits<F>(same_bits<Bits>(a < b ? a : b) | same_bits<Bits>(b < a ? b : a));
}

__device__ __forceinline__ f32 least(f32 a, f32 b) { return least_float<u32>(a, b); }
__device__ __forceinline__ f64 least(f64 a, f64 b) { return least_float<u64>(a, b); }
__device__ __forceinline__ f32 greatest(f32 a, f32 b) { return -least(-a, -b); }
__device__ __forceinline__ f64 greatest(f64 a, f64 b) { return -least(-a, -b); }
template <typename I> __device__ __forceinline__ I least(I a, I b) { return a < b ? a : b; }
template <typename I> __device__ __forceinline__ I greatest(I a, I b) { return a < b ? b : a; }

template <typename X>
__device__ __forceinline__ X combine(X a, X b) {
  if constexpr (OP == Op::Sum || OP == Op::Avg) return a + b;
  // The factor keeps short integers from being multiplied as signed ones.
  else if constexpr (OP == Op::Prod) return 1u * a * b;
  else if constexpr (OP == Op::Min) return least(a, b);
  else if constexpr (OP == Op::Max) return greatest(a, b);
  else if constexpr (OP == Op::And) return a & b;
  else if constexpr (OP == Op::Or) return a | b;
  else return a ^ b;
}

__device__ __forceinline__ T finish(A sum, u32 contributions) { return T(OP == Op::Avg ? A(sum / A(contributions)) : sum); }
