#include "textflag.h"

TEXT ·blocksHaveZero(SB), NOSPLIT, $0-17
	MOVQ     p+0(FP), SI
	MOVQ     n+8(FP), CX
	VPCMPEQB Y0, Y0, Y0 // the least byte so far, in each place

next:
	VMOVDQU (SI), Y1
	VMOVDQU 64(SI), Y2
	VPMINUB 32(SI), Y1, Y1
	VPMINUB 96(SI), Y2, Y2
	VPMINUB Y1, Y2, Y2
	VPMINUB Y2, Y0, Y0
	ADDQ    $128, SI
	SUBQ    $128, CX
	JG      next

	VPXOR    Y1, Y1, Y1
	VPCMPEQB Y0, Y1, Y1
	VPTEST   Y1, Y1
	SETNE    ret+16(FP)
	VZEROUPPER
	RET
