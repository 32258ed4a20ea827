#include "go_asm.h"
#include "textflag.h"

TEXT ·Pause(SB), NOSPLIT, $0-0
	YIELD
	RET

TEXT ·FenceDevices(SB), NOSPLIT, $0-0
	DMB $0x3 // the outer shareable domain, loads and stores
	RET

TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-16
	MOVD p+0(FP), R0
	MOVD lines+8(FP), R1

next:
	PRFM (R0), PSTL1KEEP
	ADD  $64, R0
	SUBS $1, R1
	BGT  next
	RET

TEXT ·prefetchCopy(SB), NOSPLIT, $0-24
	MOVD dst+0(FP), R0
	MOVD src+8(FP), R1
	MOVD n+16(FP), R2

next:
	PRFM (R0), PSTL2KEEP
	PRFM (R1), PLDL2KEEP
	ADD  $64, R0
	ADD  $64, R1
	SUBS $64, R2
	BGT  next
	RET

#define COPY_WORDS(label, move) \
label:                    \
	PRFM (R5), PSTL1KEEP; \
	move (R2), R6;        \
	move R6, (R0);        \
	ADD  R1, R5;          \
	ADD  R1, R0;          \
	ADD  R3, R2;          \
	SUBS $1, R4;          \
	BGT  label;           \
	RET

TEXT ·copyWords(SB), NOSPLIT, $0-48
	MOVD dst+0(FP), R0
	MOVD dstStride+8(FP), R1
	MOVD src+16(FP), R2
	MOVD srcStride+24(FP), R3
	MOVD count+32(FP), R4
	MOVD $const_wordsAhead, R5
	MADD R1, R0, R5, R5
	MOVD length+40(FP), R6
	CMP  $4, R6
	BEQ  short
	COPY_WORDS(long, MOVD)
	COPY_WORDS(short, MOVWU)
