//! CPU feature detection, and dispatch to the instruction sets that kernels are compiled for.

use crate::{DotKind, blas};

/// The environment variable that caps [`Isa::best`].
const CAP_VARIABLE: &str = "PULSENN_ISA";

/// An instruction set that this CPU supports, and whether large GEMMs use the system's BLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Isa {
    level: IsaLevel,
    blas: bool,
}

/// Ordered from the least to the most capable within each architecture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum IsaLevel {
    /// The target's baseline: SSE2, NEON, simd128 or none.
    Portable,
    Avx2,
    Avx512,
    /// Includes fp16 arithmetic, which the same cores introduced.
    Dotprod,
    I8mm,
    /// Requires 512-bit streaming vectors, which all current SME chips have.
    Sme2,
    SmeF16F16,
}

/// The ISA levels of the target architecture, fastest first.
const LEVELS: &[IsaLevel] = if cfg!(target_arch = "x86_64") {
    &[IsaLevel::Avx512, IsaLevel::Avx2, IsaLevel::Portable]
} else if cfg!(target_arch = "aarch64") {
    &[IsaLevel::SmeF16F16, IsaLevel::Sme2, IsaLevel::I8mm, IsaLevel::Dotprod, IsaLevel::Portable]
} else {
    &[IsaLevel::Portable]
};

const IS_SIMD128: bool = cfg!(all(target_arch = "wasm32", target_feature = "simd128"));

impl Isa {
    /// The fastest instruction set that is no higher than `PULSENN_ISA`, if that is set.
    ///
    /// # Errors
    /// If the variable is neither `portable` nor the [`name`](Self::name) of an instruction set of
    /// the target architecture.
    pub fn best() -> Result<Isa, String> {
        match std::env::var_os(CAP_VARIABLE) {
            Some(cap) => Self::parse_cap(&cap.to_string_lossy()),
            None => Ok(Isa { level: detect_level(), blas: blas::IS_LINKED }),
        }
    }

    fn parse_cap(cap: &str) -> Result<Isa, String> {
        let (name, blas) = cap.strip_suffix("+blas").map_or((cap, false), |name| (name, true));
        let get_name = |level: &IsaLevel| Isa { level: *level, blas: false }.name();
        let named_level = LEVELS.iter().find(|level| get_name(level) == name);
        match named_level.or((name == "portable").then_some(&IsaLevel::Portable)) {
            Some(&level) => {
                Ok(Isa { level: level.min(detect_level()), blas: blas && blas::IS_LINKED })
            }
            None => {
                let names = LEVELS.iter().map(get_name).collect::<Vec<_>>().join(", ");
                Err(format!("{CAP_VARIABLE} is {cap:?}; set it to one of {names}, or unset it"))
            }
        }
    }

    /// Every instruction set of this CPU, fastest first, ignoring `PULSENN_ISA`. Only the first
    /// uses the BLAS.
    pub fn available() -> Vec<Isa> {
        let max_level = detect_level();
        let levels = LEVELS.iter().filter(|&&level| level <= max_level);
        let with_blas = blas::IS_LINKED.then_some(Isa { level: max_level, blas: true });
        with_blas.into_iter().chain(levels.map(|&level| Isa { level, blas: false })).collect()
    }

    /// The number of `f32` lanes in a vector.
    pub fn lanes(self) -> usize {
        match self.level {
            IsaLevel::Avx2 => 8,
            IsaLevel::Avx512 => 16,
            _ => 4,
        }
    }

    /// The name that `PULSENN_ISA` accepts.
    pub fn name(self) -> &'static str {
        macro_rules! with_blas_suffix {
            ($name:literal) => {
                if self.blas { concat!($name, "+blas") } else { $name }
            };
        }
        match self.level {
            IsaLevel::Portable if cfg!(target_arch = "aarch64") => with_blas_suffix!("neon"),
            IsaLevel::Portable if IS_SIMD128 => "simd128",
            IsaLevel::Portable => with_blas_suffix!("portable"),
            IsaLevel::Avx2 => with_blas_suffix!("avx2"),
            IsaLevel::Avx512 => with_blas_suffix!("avx512"),
            IsaLevel::Dotprod => with_blas_suffix!("dotprod"),
            IsaLevel::I8mm => with_blas_suffix!("i8mm"),
            IsaLevel::Sme2 => with_blas_suffix!("sme2"),
            IsaLevel::SmeF16F16 => with_blas_suffix!("sme-f16f16"),
        }
    }

    /// The integer dot product that is faster than `f32` FMAs on this instruction set, if any.
    pub fn int8_dot_kind(self) -> Option<DotKind> {
        match self.level {
            IsaLevel::Portable => IS_SIMD128.then_some(DotKind::I16x2),
            IsaLevel::Avx2 => Some(DotKind::I16x2),
            _ => Some(DotKind::I8x4),
        }
    }

    /// A faster dot product for weights whose magnitude is at most [`DotKind::REDUCED_RANGE_MAX`],
    /// if any.
    pub fn reduced_range_dot_kind(self) -> Option<DotKind> {
        (self.level == IsaLevel::Avx2).then_some(DotKind::I8x4ReducedRange)
    }

    /// Whether the instruction set has a `bfloat16` dot product.
    pub fn has_bf16(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.level == IsaLevel::Avx512 {
            return is_x86_feature_detected!("avx512bf16");
        }
        false
    }

    /// Whether the instruction set has fp16 arithmetic, which
    /// [`with_fp16_arithmetic`](crate::PackedWeightOnly::with_fp16_arithmetic) enables.
    pub fn has_f16(self) -> bool {
        self.level >= IsaLevel::Dotprod
    }

    pub(crate) fn has_blas(self) -> bool {
        self.blas
    }

    /// Whether large GEMMs run on an accelerator: SME or the BLAS.
    pub(crate) fn has_matrix_unit(self) -> bool {
        (crate::blas::IS_LINKED && self.blas) || self.level >= IsaLevel::Sme2
    }

    pub(crate) fn level(self) -> IsaLevel {
        self.level
    }
}

fn detect_level() -> IsaLevel {
    #[cfg(target_arch = "x86_64")]
    {
        let detected = fearless_simd::Level::new();
        if detected.as_avx512().is_some() {
            return IsaLevel::Avx512;
        }
        if detected.as_avx2().is_some() {
            return IsaLevel::Avx2;
        }
    }
    #[cfg(target_arch = "aarch64")]
    if std::arch::is_aarch64_feature_detected!("dotprod")
        && std::arch::is_aarch64_feature_detected!("fp16")
    {
        return match std::arch::is_aarch64_feature_detected!("i8mm") {
            true => crate::sme::detect_level().unwrap_or(IsaLevel::I8mm),
            false => IsaLevel::Dotprod,
        };
    }
    IsaLevel::Portable
}

/// Evaluates `$body` with the type `$level` bound to the [`SimdExt`](crate::simd::SimdExt) token
/// of `$isa`. An [`Isa`] proves CPU support, so `$body` may call `assume_available`.
macro_rules! dispatch_isa {
    ($isa:expr, $level:ident => $body:expr) => {
        match $isa.level() {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu_info::IsaLevel::Avx512 => {
                type $level = fearless_simd::x86::Avx512;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu_info::IsaLevel::Avx2 => {
                type $level = fearless_simd::x86::Avx2;
                $body
            }
            _ => {
                type $level = $crate::simd::Portable;
                $body
            }
        }
    };
}
pub(crate) use dispatch_isa;

#[cfg(test)]
mod tests {
    use super::*;
    use crate::simd::SimdExt;

    #[test]
    fn isa_cap_lowers_the_level_and_never_raises_it() {
        for isa in Isa::available() {
            assert_eq!(Isa::parse_cap(isa.name()), Ok(isa));
            assert_eq!(isa.lanes(), dispatch_isa!(isa, S => S::LANES));
        }
        assert_eq!(
            Isa::parse_cap(Isa { level: LEVELS[0], blas: true }.name()),
            Ok(Isa::available()[0])
        );
        assert_eq!(Isa::parse_cap("portable").ok(), Isa::available().pop());
        assert!(Isa::parse_cap("sse9").unwrap_err().contains("sse9"));
    }
}
