// The SPIR-V of the Intel build's kernels, for modules.cpp.
    .section .rodata
    .balign 4
    .globl nybble_modules_begin, nybble_modules_end
    .hidden nybble_modules_begin, nybble_modules_end
nybble_modules_begin:
    .incbin "modules.spv"
nybble_modules_end:
    .section .note.GNU-stack, "", @progbits
