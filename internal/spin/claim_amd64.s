#include "textflag.h"

// func Claim(word *atomic.Uint32)
TEXT ·Claim(SB), NOSPLIT, $0-8
	MOVQ word+0(FP), AX
	BYTE $0x0f; BYTE $0x0d; BYTE $0x08 // PREFETCHW (AX)
	RET
