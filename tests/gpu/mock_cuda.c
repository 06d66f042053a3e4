/* The part of the mock driver that Python cannot be: a library called libcuda.so.1, and threads.
 *
 * A block's threads are coroutines that take turns, from the last, wherever one has to wait.
 * The warp's instructions follow the fragment layouts in NVIDIA's PTX manual. */
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

void *(*mock_lookup)(const char *);

int cuGetProcAddress_v2(const char *name, void **found, int version, uint64_t flags, int *status) {
    *found = mock_lookup(name);
    return 0;
}

enum { THREADS = 1024, STACK = 1 << 16 };
struct gate { int waiting, round; };
static ucontext_t scheduler, contexts[THREADS];
static char stacks[THREADS][STACK], done[THREADS];
static int me, alive, block, size[3];
static struct gate everyone, warps[THREADS / 32];
static void (*kernel)(void **);
static void **parameters;

int mock_register(int which) {
    int values[] = {me % size[0], me / size[0] % size[1], me / size[0] / size[1], block};
    return values[which];
}

static void pass(struct gate *gate, const int *expected) {
    int round = gate->round;
    gate->waiting++;
    while (gate->round == round) {
        if (gate->waiting >= *expected) *gate = (struct gate){0, round + 1};
        else swapcontext(&contexts[me], &scheduler);
    }
}

void mock_barrier(void) { pass(&everyone, &alive); }

/* Each thread puts down its words, and then sees those of its whole warp. */
static void exchange(const void *words, int count, uint32_t (*warp)[6]) {
    static uint32_t table[THREADS][6];
    static const int whole = 32;
    memcpy(table[me], words, 4 * count);
    pass(&warps[me / 32], &whole);
    memcpy(warp, table[me / 32 * 32], sizeof table[0] * 32);
    pass(&warps[me / 32], &whole);
}

void mock_ldmatrix(const void *row, int count, int transposed, uint16_t *result) {
    uint32_t warp[32][6];
    uint16_t cells[8];
    if ((uintptr_t)row % 16) abort();
    exchange(row, 4, warp);
    for (int matrix = 0; matrix < count; matrix++)
        for (int half = 0; half < 2; half++) {
            int group = me % 32 / 4, pair = me % 4 * 2 + half;
            memcpy(cells, warp[matrix * 8 + (transposed ? pair : group)], 16);
            result[matrix * 2 + half] = cells[transposed ? group : pair];
        }
}

/* kind: 0 is float16, 1 is bfloat16, and 2 is TF32. */
static float cell(uint32_t word, int kind, int half) {
    float value;
    uint32_t bits = word >> 16 * half & 0xffff, exponent = bits >> 10 & 31;
    if (kind == 0)
        return ldexpf((bits & 1023) + (exponent ? 1024 : 0), (exponent ? exponent : 1) - 25.f) *
               (bits >> 15 ? -1 : 1);
    bits = kind == 1 ? bits << 16 : word & 0xffffe000;
    memcpy(&value, &bits, 4);
    return value;
}

void mock_mma(const uint32_t *factors, int kind, float *sums) {
    uint32_t warp[32][6];
    int packed = kind == 2 ? 1 : 2;
    exchange(factors, 6, warp);
    for (int at = 0; at < 4; at++)
        for (int k = 0; k < 8 * packed; k++) {
            int row = me % 32 / 4, column = me % 4 * 2 + at % 2;
            int holder = k / packed % 4, far = k / packed / 4;
            sums[at] += cell(warp[row * 4 + holder][far * 2 + at / 2], kind, k % packed) *
                        cell(warp[column * 4 + holder][4 + far], kind, k % packed);
        }
}

static void start(void) {
    kernel(parameters);
    done[me] = 1;
    alive--;
}

void mock_launch(void (*code)(void **), void **given, int blocks, int x, int y, int z) {
    kernel = code, parameters = given, size[0] = x, size[1] = y, size[2] = z;
    for (block = blocks - 1; block >= 0; block--) {
        for (me = 0; me < x * y * z; me++) {
            getcontext(&contexts[me]);
            contexts[me].uc_stack = (stack_t){.ss_sp = stacks[me], .ss_size = STACK};
            contexts[me].uc_link = &scheduler;
            makecontext(&contexts[me], start, 0);
            done[me] = 0;
        }
        for (alive = x * y * z; alive;)
            for (me = x * y * z - 1; me >= 0; me--)
                if (!done[me]) swapcontext(&scheduler, &contexts[me]);
    }
}
