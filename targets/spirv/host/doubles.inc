/* A SPIR-V kernel that tests a device's doubles. Vulkan promises them only a float's precision,
 * and kernels of the cpu profile need every integer below 2^53 to be exact.
 *
 * Each of 64 invocations makes up an x of 2 to 32 bits, a w with which the product has 51, and a c
 * of 50. It computes x * w + c as the kernels do, in the fraction of a double, and again in 64-bit
 * integers. It writes 1 to its word of binding 0 if they agree. The comments are the assembly. */
static const uint32_t doubles_kernel[] = {
    0x7230203, 0x10300, 0, 52, 0,
    0x20011, 1,                                 /* OpCapability Shader */
    0x20011, 10,                                /* OpCapability Float64 */
    0x20011, 11,                                /* OpCapability Int64 */
    0x6000b, 1, 0x4c534c47, 0x6474732e, 0x3035342e, 0, /* %glsl = OpExtInstImport "GLSL.std.450" */
    0x3000e, 0, 1,                              /* OpMemoryModel Logical GLSL450 */
    0x6000f, 5, 2, 0x6e69616d, 0, 3,            /* OpEntryPoint GLCompute %main "main" %index */
    0x60010, 2, 17, 64, 1, 1,                   /* OpExecutionMode %main LocalSize 64 1 1 */
    0x40047, 3, 11, 29,                         /* OpDecorate %index BuiltIn LocalInvocationIndex */
    0x40047, 4, 6, 4,                           /* OpDecorate %array ArrayStride 4 */
    0x30047, 5, 2,                              /* OpDecorate %block Block */
    0x50048, 5, 0, 35, 0,                       /* OpMemberDecorate %block 0 Offset 0 */
    0x40047, 6, 34, 0,                          /* OpDecorate %verdicts DescriptorSet 0 */
    0x40047, 6, 33, 0,                          /* OpDecorate %verdicts Binding 0 */
    0x20013, 7,                                 /* %void = OpTypeVoid */
    0x30021, 8, 7,                              /* %signature = OpTypeFunction %void */
    0x20014, 9,                                 /* %bool = OpTypeBool */
    0x40015, 10, 32, 0,                         /* %int = OpTypeInt 32 0 */
    0x40015, 11, 64, 0,                         /* %long = OpTypeInt 64 0 */
    0x30016, 12, 64,                            /* %double = OpTypeFloat 64 */
    0x3001d, 4, 10,                             /* %array = OpTypeRuntimeArray %int */
    0x3001e, 5, 4,                              /* %block = OpTypeStruct %array */
    0x40020, 13, 12, 5,                         /* %to_block = OpTypePointer StorageBuffer %block */
    0x40020, 14, 12, 10,                        /* %to_word = OpTypePointer StorageBuffer %int */
    0x40020, 15, 1, 10,                         /* %to_input = OpTypePointer Input %int */
    0x4003b, 13, 6, 12,                         /* %verdicts = OpVariable %to_block StorageBuffer */
    0x4003b, 15, 3, 1,                          /* %index = OpVariable %to_input Input */
    0x4002b, 10, 16, 0,                         /* %c0 = OpConstant %int 0 */
    0x4002b, 10, 17, 1,                         /* %c1 = OpConstant %int 1 */
    0x4002b, 10, 18, 14,                        /* %c14 = OpConstant %int 14 */
    0x4002b, 10, 19, 31,                        /* %c31 = OpConstant %int 31 */
    0x4002b, 10, 20, 32,                        /* %c32 = OpConstant %int 32 */
    0x4002b, 10, 21, 76,                        /* %c76 = OpConstant %int 76 */
    0x5002b, 11, 22, 0x7f4a7c15, 0x9e3779b9,    /* %golden = OpConstant %long 0x9e3779b97f4a7c15 */
    0x5002b, 11, 23, 0, 0x43380000,             /* %middle = OpConstant %long 0x4338000000000000 */
    0x5002b, 12, 24, 0, 0x43380000,             /* %offset = OpConstant %double 0x1.8p52 */
    0x50036, 7, 2, 0, 8,                        /* %main = OpFunction %void None %signature */
    0x200f8, 25,                                /* %entry = OpLabel */
    0x4003d, 10, 26, 3,                         /* %i = OpLoad %int %index */
    0x50080, 10, 27, 26, 19,                    /* %n = OpIAdd %int %i %c31 */
    0x40071, 11, 28, 27,                        /* %seed = OpUConvert %long %n */
    0x50084, 11, 29, 28, 22,                    /* %r1 = OpIMul %long %seed %golden */
    0x50084, 11, 30, 29, 22,                    /* %r2 = OpIMul %long %r1 %golden */
    0x50084, 11, 31, 30, 22,                    /* %r3 = OpIMul %long %r2 %golden */
    0x50089, 10, 32, 26, 19,                    /* %narrower = OpUMod %int %i %c31 */
    0x50080, 10, 33, 32, 20,                    /* %x_shift = OpIAdd %int %narrower %c32 */
    0x50082, 10, 34, 21, 33,                    /* %w_shift = OpISub %int %c76 %x_shift */
    0x500c3, 11, 35, 29, 33,                    /* %x = OpShiftRightArithmetic %long %r1 %x_shift */
    0x500c3, 11, 36, 30, 34,                    /* %w = OpShiftRightArithmetic %long %r2 %w_shift */
    0x500c3, 11, 37, 31, 18,                    /* %c = OpShiftRightArithmetic %long %r3 %c14 */
    0x40071, 10, 38, 35,                        /* %x_word = OpUConvert %int %x */
    0x4006f, 12, 39, 38,                        /* %x_real = OpConvertSToF %double %x_word */
    0x50080, 11, 40, 23, 36,                    /* %w_bits = OpIAdd %long %middle %w */
    0x4007c, 12, 41, 40,                        /* %w_raised = OpBitcast %double %w_bits */
    0x50083, 12, 42, 41, 24,                    /* %w_real = OpFSub %double %w_raised %offset */
    0x50080, 11, 43, 23, 37,                    /* %c_bits = OpIAdd %long %middle %c */
    0x4007c, 12, 44, 43,                        /* %c_real = OpBitcast %double %c_bits */
    0x8000c, 12, 45, 1, 50, 39, 42, 44,         /* %sum = OpExtInst %double %glsl Fma %x_real %w_real %c_real */
    0x4007c, 11, 46, 45,                        /* %found = OpBitcast %long %sum */
    0x50084, 11, 47, 35, 36,                    /* %product = OpIMul %long %x %w */
    0x50080, 11, 48, 43, 47,                    /* %expected = OpIAdd %long %c_bits %product */
    0x500aa, 9, 49, 46, 48,                     /* %same = OpIEqual %bool %found %expected */
    0x600a9, 10, 50, 49, 17, 16,                /* %verdict = OpSelect %int %same %c1 %c0 */
    0x60041, 14, 51, 6, 16, 26,                 /* %place = OpAccessChain %to_word %verdicts %c0 %i */
    0x3003e, 51, 50,                            /* OpStore %place %verdict */
    0x100fd,                                    /* OpReturn */
    0x10038,                                    /* OpFunctionEnd */
};
