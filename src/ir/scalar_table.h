// The scalar functions, each defined once: the evaluator compiles these expressions, and the code generator pastes
// their text into kernels.
//
// X(NAME, name, operands, result, on floats, on integers)
//   The operands are a, b and c, of type T. U is an unsigned type at least as wide as T and as int, and IS_SIGNED says
//   whether T is signed. Maths functions are type-generic. A result is SAME (T) or BOOL. A bool is an integer that is 0
//   or 1. NOT_DEFINED marks a class of types that the function does not take.
//   Integers wrap, and division by zero gives 0. MIN and MAX return NaN if either operand is NaN.
#pragma once

// clang-format off
#define SCALAR_FUNCTIONS(X) \
  X(NEG,     neg,     1, SAME, -a,                                   (U)0 - (U)a) \
  X(ABS,     abs,     1, SAME, fabs(a),                              a > 0 ? (U)a : IS_SIGNED ? (U)0 - (U)a : 0) \
  X(SIGN,    sign,    1, SAME, a > 0 ? (T)1 : a < 0 ? (T)-1 : a,     a > 0 ? 1 : a ? -1 : 0) \
  X(FLOOR,   floor,   1, SAME, floor(a),                             NOT_DEFINED) \
  X(CEIL,    ceil,    1, SAME, ceil(a),                              NOT_DEFINED) \
  X(ROUND,   round,   1, SAME, rint(a),                              NOT_DEFINED) \
  X(SQRT,    sqrt,    1, SAME, sqrt(a),                              NOT_DEFINED) \
  X(EXP,     exp,     1, SAME, exp(a),                               NOT_DEFINED) \
  X(EXPM1,   expm1,   1, SAME, expm1(a),                             NOT_DEFINED) \
  X(LOG,     log,     1, SAME, log(a),                               NOT_DEFINED) \
  X(LOG1P,   log1p,   1, SAME, log1p(a),                             NOT_DEFINED) \
  X(SIN,     sin,     1, SAME, sin(a),                               NOT_DEFINED) \
  X(COS,     cos,     1, SAME, cos(a),                               NOT_DEFINED) \
  X(TAN,     tan,     1, SAME, tan(a),                               NOT_DEFINED) \
  X(ASIN,    asin,    1, SAME, asin(a),                              NOT_DEFINED) \
  X(ACOS,    acos,    1, SAME, acos(a),                              NOT_DEFINED) \
  X(ATAN,    atan,    1, SAME, atan(a),                              NOT_DEFINED) \
  X(SINH,    sinh,    1, SAME, sinh(a),                              NOT_DEFINED) \
  X(COSH,    cosh,    1, SAME, cosh(a),                              NOT_DEFINED) \
  X(TANH,    tanh,    1, SAME, tanh(a),                              NOT_DEFINED) \
  X(ASINH,   asinh,   1, SAME, asinh(a),                             NOT_DEFINED) \
  X(ACOSH,   acosh,   1, SAME, acosh(a),                             NOT_DEFINED) \
  X(ATANH,   atanh,   1, SAME, atanh(a),                             NOT_DEFINED) \
  X(ERF,     erf,     1, SAME, erf(a),                               NOT_DEFINED) \
  X(SIGMOID, sigmoid, 1, SAME, (T)1 / ((T)1 + exp(-a)),              NOT_DEFINED) \
  X(GELU,    gelu,    1, SAME, (T)0.5 * a * ((T)1 + erf(a * (T)0.70710678118654752440)), NOT_DEFINED) \
  X(ADD,     add,     2, SAME, a + b,                                (U)a + (U)b) \
  X(SUB,     sub,     2, SAME, a - b,                                (U)a - (U)b) \
  X(MUL,     mul,     2, SAME, (a) * (b),                            (U)a * (U)b) \
  X(DIV,     div,     2, SAME, a / b,                                b == 0 ? 0 : IS_SIGNED && b == (T)-1 ? (U)0 - (U)a : (U)(a / b)) \
  X(REM,     rem,     2, SAME, fmod(a, b),                           b == 0 || (IS_SIGNED && b == (T)-1) ? 0 : a % b) \
  X(POW,     pow,     2, SAME, pow(a, b),                            integer_power((i64)a, (i64)b)) \
  X(MIN,     min,     2, SAME, a < b || a != a ? a : b,              a < b ? a : b) \
  X(MAX,     max,     2, SAME, a > b || a != a ? a : b,              a > b ? a : b) \
  X(AND,     and,     2, SAME, NOT_DEFINED,                          (a) & (b)) \
  X(OR,      or,      2, SAME, NOT_DEFINED,                          a | b) \
  X(XOR,     xor,     2, SAME, NOT_DEFINED,                          a ^ b) \
  X(SHL,     shl,     2, SAME, NOT_DEFINED,                          (U)b < 8 * sizeof(T) ? (U)a << (U)b : 0) \
  X(SHR,     shr,     2, SAME, NOT_DEFINED,                          (U)b < 8 * sizeof(T) ? a >> (U)b : IS_SIGNED ? a >> (8 * sizeof(T) - 1) : 0) \
  X(EQ,      eq,      2, BOOL, a == b,                               a == b) \
  X(NE,      ne,      2, BOOL, a != b,                               a != b) \
  X(LT,      lt,      2, BOOL, a < b,                                a < b) \
  X(LE,      le,      2, BOOL, a <= b,                               a <= b)
// clang-format on
