/* Moves a Mersenne Twister, which is torch's generator on the host, far ahead in a millisecond.
 *
 * Its words obey a linear rule over the bits. So the word n places on is a sum of the next 19,937,
 * chosen by the terms of t^n modulo that rule's polynomial (Haramoto and others, 2008, "Efficient
 * jump ahead for F2-linear random number generators"). A polynomial has one byte for each term. */
#include "null.h"

enum { WORDS = 624, MIDDLE = 397, DEGREE = 19937 };
static const uint32_t TWIST = 0x9908b0df;

typedef uint8_t sixteen_bytes __attribute__((vector_size(16), aligned(1), may_alias));

static void add(void *to, const void *from, size_t size) {
    size_t i = 0;
    for (; i + 16 <= size; i += 16)
        *(sixteen_bytes *)((char *)to + i) ^= *(const sixteen_bytes *)((const char *)from + i);
    for (; i < size; i++) ((char *)to)[i] ^= ((const char *)from)[i];
}

/* The polynomial of the rule, by Horner's scheme on the formula in Matsumoto and Nishimura's paper
 * of 1998: one factor for each bit of a word, of which 31 come from the following word. */
static void find_rule(uint8_t rule[DEGREE + 1]) {
    uint8_t product[DEGREE + 1];
    memset(rule, 0, DEGREE + 1), rule[0] = 1;
    for (int bit = 0; bit < 32; bit++) {
        int lower = bit < 31;
        memset(product, 0, sizeof product);
        add(product + WORDS - lower, rule, DEGREE + 1 - (WORDS - lower));
        add(product + MIDDLE - lower, rule, DEGREE + 1 - (WORDS - lower));
        product[0] ^= TWIST >> bit & 1;
        memcpy(rule, product, sizeof product);
    }
}

/* Writes the DEGREE terms of t^places. */
void memkit_null_plan_jump(uint64_t places, uint8_t *jump) {
    uint8_t rule[DEGREE + 1], square[2 * DEGREE];
    int terms[DEGREE], count = 0;
    find_rule(rule);
    for (int i = 0; i < DEGREE; i++)
        if (rule[i]) terms[count++] = i;
    int gap = DEGREE - terms[count - 1]; /* so many high terms can be replaced at once */
    memset(jump, 0, DEGREE), jump[0] = 1;
    for (int bit = 63 - __builtin_clzll(places | 1); bit >= 0; bit--) {
        memset(square, 0, sizeof square);
        for (int i = 0; i < DEGREE; i++) square[2 * i + (places >> bit & 1)] = jump[i];
        for (int end = 2 * DEGREE; end > DEGREE; end -= gap) {
            int start = end - gap > DEGREE ? end - gap : DEGREE;
            for (int i = 0; i < count; i++)
                add(square + start - DEGREE + terms[i], square + start, end - start);
        }
        memcpy(jump, square, DEGREE);
    }
}

/* torch saves each word in 8 bytes. */
void memkit_null_jump(uint64_t state[WORDS], const uint8_t *jump) {
    uint32_t words[DEGREE + WORDS], sum[WORDS] = {0};
    for (int i = 0; i < WORDS; i++) words[i] = state[i];
    for (int i = 0; i < DEGREE; i++) {
        uint32_t joined = (words[i] & 0x80000000) | (words[i + 1] & 0x7fffffff);
        words[i + WORDS] = words[i + MIDDLE] ^ joined >> 1 ^ (joined & 1 ? TWIST : 0);
    }
    for (int i = 0; i < DEGREE; i++)
        if (jump[i]) add(sum, words + i, sizeof sum);
    for (int i = 0; i < WORDS; i++) state[i] = sum[i];
}
