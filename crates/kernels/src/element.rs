//! What can be sent, and how it can be combined.

use float8::{F8E4M3, F8E5M2};
use half::{bf16, f16};

/// A type that collectives work on: an integer of 8 to 64 bits, `F8E4M3`, `F8E5M2`, `f16`, `bf16`, `f32` or `f64`.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type as a value.
    const DTYPE: DType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($variant:ident $type:ident),*) => {
        /// An [`Element`] type as a value.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::VariantArray)]
        #[strum(serialize_all = "lowercase")]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant),*
        }

        impl DType {
            /// The bytes in an element.
            pub const fn size(self) -> usize {
                match self {
                    $(Self::$variant => size_of::<$type>()),*
                }
            }
        }

        $(
            impl sealed::Sealed for $type {}

            impl Element for $type {
                const DTYPE: DType = DType::$variant;
            }
        )*
    };
}

elements!(I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32, I64 i64, U64 u64, F16 f16, Bf16 bf16, F32 f32, F64 f64,
    F8e4m3 F8E4M3, F8e5m2 F8E5M2);

/// Evaluates an expression with `$T` as the type that a [`DType`] stands for.
///
/// ```
/// use tutti_kernels::{DType, with_element};
///
/// assert_eq!(with_element!(DType::Bf16, T => size_of::<T>()), 2);
/// ```
#[macro_export]
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::with_element!(@cases $dtype, $T, $body; I8 i8, U8 u8, I16 i16, U16 u16, I32 i32, U32 u32,
            I64 i64, U64 u64, F16 $crate::f16, Bf16 $crate::bf16, F32 f32, F64 f64, F8e4m3 $crate::F8E4M3,
            F8e5m2 $crate::F8E5M2)
    };
    (@cases $dtype:expr, $T:ident, $body:expr; $($variant:ident $type:ty),*) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}

impl DType {
    /// Whether it is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64 | Self::F8e4m3 | Self::F8e5m2)
    }
}

/// How a reduction combines elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, strum::Display, strum::EnumString, strum::VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Op {
    /// The sum. Integers wrap.
    Sum,
    /// The product. Integers wrap.
    Prod,
    /// The least. NaN wins, and -0 is less than +0.
    Min,
    /// The greatest. NaN wins, and +0 is greater than -0.
    Max,
    /// The sum divided by the number of ranks in it. Integers do not overflow, and round toward zero.
    Avg,
    /// Bitwise and, for integers.
    And,
    /// Bitwise or, for integers.
    Or,
    /// Bitwise exclusive or, for integers.
    Xor,
}

impl Op {
    /// Whether the operator is defined for the type.
    pub const fn supports(self, dtype: DType) -> bool {
        !(dtype.is_float() && matches!(self, Self::And | Self::Or | Self::Xor))
    }
}
