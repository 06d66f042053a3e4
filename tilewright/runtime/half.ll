; The conversions of float16 that LLVM calls on a CPU that has no instructions for them. A C
; compiler's own library may lack them, and Python may not have loaded it.

define float @__extendhfsf2(half %x) {
  %short = bitcast half %x to i16
  %bits = zext i16 %short to i32
  %size = and i32 %bits, u0x7FFF
  %moved = shl i32 %size, 13
  %normal = add i32 %moved, u0x38000000  ; the exponents' biases differ by 112
  %special = or i32 %moved, u0x7F800000
  %units = uitofp i32 %size to float
  %scaled = fmul float %units, 0x3E70000000000000  ; 2^-24
  %tiny = bitcast float %scaled to i32
  %is.tiny = icmp ult i32 %size, u0x0400
  %is.special = icmp uge i32 %size, u0x7C00
  %finite = select i1 %is.tiny, i32 %tiny, i32 %normal
  %magnitude = select i1 %is.special, i32 %special, i32 %finite
  %sign.low = and i32 %bits, u0x8000
  %sign = shl i32 %sign.low, 16
  %signed = or i32 %magnitude, %sign
  %result = bitcast i32 %signed to float
  ret float %result
}

define double @__extendhfdf2(half %x) {
  %single = call float @__extendhfsf2(half %x)
  %result = fpext float %single to double
  ret double %result
}

; To the nearest, and ties to even.
define half @__truncsfhf2(float %x) {
  %bits = bitcast float %x to i32
  %size = and i32 %bits, u0x7FFFFFFF
  %kept = lshr i32 %size, 13
  %odd = and i32 %kept, 1
  %rebiased = sub i32 %size, u0x38000000
  %almost = add i32 %rebiased, u0xFFF
  %raised = add i32 %almost, %odd
  %rounded = lshr i32 %raised, 13
  %normal = call i32 @llvm.umin(i32 %rounded, i32 u0x7C00)
  ; The last place of 0.5 is 2^-24, so adding it rounds a tiny number to those units.
  %absolute = bitcast i32 %size to float
  %sum = fadd float %absolute, 0.5
  %sum.bits = bitcast float %sum to i32
  %tiny = sub i32 %sum.bits, u0x3F000000
  %is.tiny = icmp ult i32 %size, u0x38800000
  %is.nan = icmp ugt i32 %size, u0x7F800000
  %number = select i1 %is.tiny, i32 %tiny, i32 %normal
  %magnitude = select i1 %is.nan, i32 u0x7E00, i32 %number
  %high = lshr i32 %bits, 16
  %sign = and i32 %high, u0x8000
  %signed = or i32 %magnitude, %sign
  %short = trunc i32 %signed to i16
  %result = bitcast i16 %short to half
  ret half %result
}
