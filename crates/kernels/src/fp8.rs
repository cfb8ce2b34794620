//! Conversions of 8-bit floats that become vector instructions, which the `float8` crate's do not.

#[derive(Clone, Copy)]
pub(crate) struct Format {
    mantissa: u32,
    bias: u32,
    largest: f32,
    /// The least magnitude that is not finite. In E4M3 it is the NaN, and in E5M2 infinity.
    special: u32,
}

pub(crate) const E4M3: Format = Format { mantissa: 3, bias: 7, largest: 448.0, special: 0x7f };
pub(crate) const E5M2: Format = Format { mantissa: 2, bias: 15, largest: 57344.0, special: 0x7c };

const NAN: u32 = 0x7f;

impl Format {
    /// The number whose last bit is worth the format's least step.
    #[inline(always)]
    fn ruler(self) -> f32 {
        f32::from_bits((127 + 24 - self.bias - self.mantissa) << 23)
    }

    #[inline(always)]
    pub fn widen(self, bits: u8) -> f32 {
        let (sign, size) = (u32::from(bits & 0x80) << 24, u32::from(bits & 0x7f));
        let normal = (size + ((127 - self.bias) << self.mantissa)) << (23 - self.mantissa);
        let subnormal = (f32::from_bits(self.ruler().to_bits() + size) - self.ruler()).to_bits();
        let finite = if size < 1 << self.mantissa { subnormal } else { normal };
        let special = f32::INFINITY.to_bits() | size << (23 - self.mantissa);
        f32::from_bits(sign | if size < self.special { finite } else { special })
    }

    /// Rounds to the nearest even. What is too large becomes the largest number, but E5M2 keeps an infinity.
    #[inline(always)]
    pub fn narrow(self, value: f32) -> u8 {
        let (size, dropped) = (value.abs().min(self.largest), 23 - self.mantissa);
        let rounded = size.to_bits() + (1 << (dropped - 1)) - 1 + (size.to_bits() >> dropped & 1);
        let normal = (rounded >> dropped).wrapping_sub((127 - self.bias) << self.mantissa);
        let subnormal = (size + self.ruler()).to_bits() - self.ruler().to_bits();
        let finite = if size.to_bits() < (128 - self.bias) << 23 { subnormal } else { normal };
        let number = if value.is_infinite() && self.special != NAN { self.special } else { finite };
        (value.to_bits() >> 24 & 0x80 | if value.is_nan() { NAN } else { number }) as u8
    }
}

#[cfg(test)]
mod tests {
    use float8::{F8E4M3, F8E5M2};

    use super::*;

    #[test]
    fn conversions_match_the_float8_crate() {
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || a.is_nan() && b.is_nan();
        for bits in 0..=u8::MAX {
            assert!(same(E4M3.widen(bits), F8E4M3::from_bits(bits).to_f32()), "{bits:x}");
            assert!(same(E5M2.widen(bits), F8E5M2::from_bits(bits).to_f32()), "{bits:x}");
        }
        let near_every_tie =
            (0..1 << 16).flat_map(|high| [0, 1, 0xffff].map(|low| f32::from_bits(high << 16 | low)));
        for value in near_every_tie {
            assert!(same(E4M3.widen(E4M3.narrow(value)), F8E4M3::from_f32(value).to_f32()), "{value}");
            let expected = if value.is_infinite() { value } else { F8E5M2::from_f32(value).to_f32() };
            assert!(same(E5M2.widen(E5M2.narrow(value)), expected), "{value}");
        }
    }
}
