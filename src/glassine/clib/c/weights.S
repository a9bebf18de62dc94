/* The packed weights, as read-only data. The system maps them, so processes share one copy. */
#if defined(__APPLE__)
#define WEIGHTS _glassine_weights
    .const
    .private_extern WEIGHTS
#elif defined(_WIN32)
#define WEIGHTS glassine_weights
    .section .rdata, "dr"
#else
#define WEIGHTS glassine_weights
    .section .note.GNU-stack, "", %progbits
    .section .rodata
    .hidden WEIGHTS
#endif
    .globl WEIGHTS
    .balign 4096
WEIGHTS:
    .incbin "weights.bin"
