#include "go_asm.h"
#include "textflag.h"

// PREFETCHW (AX), which the assembler lacks.
#define PREFETCHW_AX BYTE $0x0f; BYTE $0x0d; BYTE $0x08

TEXT ·Pause(SB), NOSPLIT, $0-0
	PAUSE
	RET

// That order holds by itself.
TEXT ·FenceDevices(SB), NOSPLIT, $0-0
	RET

TEXT ·PrefetchForWrite(SB), NOSPLIT, $0-16
	MOVQ p+0(FP), AX
	MOVQ lines+8(FP), CX

next:
	PREFETCHW_AX
	ADDQ $64, AX
	DECQ CX
	JG   next
	RET

TEXT ·streamLines(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ lines+16(FP), CX

next:
	PREFETCHT1 4096(SI) // the hardware's prefetcher stops at the end of a page
	MOVOU      (SI), X0
	MOVOU      16(SI), X1
	MOVOU      32(SI), X2
	MOVOU      48(SI), X3
	MOVNTO     X0, (DI)
	MOVNTO     X1, 16(DI)
	MOVNTO     X2, 32(DI)
	MOVNTO     X3, 48(DI)
	ADDQ       $64, SI
	ADDQ       $64, DI
	DECQ       CX
	JG         next
	SFENCE                // these stores are not ordered otherwise
	RET

TEXT ·claimLines(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), DI
	MOVQ src+8(FP), SI
	MOVQ lines+16(FP), CX
	MOVQ DI, AX // the next line to claim
	MOVQ $const_linesAhead, DX

first:
	PREFETCHW_AX
	ADDQ $64, AX
	DECQ DX
	JG   first

next:
	CMPQ CX, $const_linesAhead
	JLE  copy // the lines behind dst may be in the reader's hands
	PREFETCHW_AX
	ADDQ $64, AX

copy:
	PREFETCHT1 4096(SI)
	VMOVDQU    (SI), Y0
	VMOVDQU    32(SI), Y1
	VMOVDQU    Y0, (DI)
	VMOVDQU    Y1, 32(DI)
	ADDQ       $64, SI
	ADDQ       $64, DI
	DECQ       CX
	JG         next
	VZEROUPPER
	RET

TEXT ·prefetchCopy(SB), NOSPLIT, $0-24
	MOVQ dst+0(FP), AX
	MOVQ src+8(FP), SI
	MOVQ n+16(FP), CX

next:
	PREFETCHT1 (SI)
	PREFETCHW_AX
	ADDQ       $64, SI
	ADDQ       $64, AX
	SUBQ       $64, CX
	JG         next
	RET

// Words that share lines go four at a time, and only the first asks ahead.
#define COPY_WORDS(four, one, move) \
	CMPQ R8, $16;           \
	JG   one;               \
	CMPQ R9, $16;           \
	JG   one;               \
four:                           \
	CMPQ CX, $4;            \
	JLE  one;               \
	LEAQ 1024(DI), AX;      \
	PREFETCHW_AX;           \
	PREFETCHT0 1024(SI);    \
	move (SI), DX;          \
	move (SI)(R9*1), BX;    \
	move DX, (DI);          \
	move BX, (DI)(R8*1);    \
	move (SI)(R9*2), DX;    \
	move (SI)(R11*1), BX;   \
	move DX, (DI)(R8*2);    \
	move BX, (DI)(R10*1);   \
	LEAQ (SI)(R9*4), SI;    \
	LEAQ (DI)(R8*4), DI;    \
	SUBQ $4, CX;            \
	JMP  four;              \
one:                            \
	LEAQ (DI)(R12*1), AX;   \
	PREFETCHW_AX;           \
	move (SI), DX;          \
	move DX, (DI);          \
	ADDQ R8, DI;            \
	ADDQ R9, SI;            \
	DECQ CX;                \
	JG   one;               \
	RET

TEXT ·copyWords(SB), NOSPLIT, $0-48
	MOVQ   dst+0(FP), DI
	MOVQ   dstStride+8(FP), R8
	MOVQ   src+16(FP), SI
	MOVQ   srcStride+24(FP), R9
	MOVQ   count+32(FP), CX
	LEAQ   (R8)(R8*2), R10
	LEAQ   (R9)(R9*2), R11
	IMUL3Q $const_wordsAhead, R8, R12
	CMPQ   length+40(FP), $4
	JEQ    short
	COPY_WORDS(fourLong, oneLong, MOVQ)

short:
	COPY_WORDS(fourShort, oneShort, MOVL)
