/* cuSPARSE's matrices, and the calls that answer with the size of a result. Its header needs parts
 * of the toolkit, so these have plain types. 0 is success. */
#include "null.h"

enum { ALLOCATION_FAILED = 2 };

struct matrix { int64_t rows, columns, entries; };

static int create(struct matrix **out, int64_t rows, int64_t columns, int64_t entries) {
    if (!(*out = malloc(sizeof **out))) return ALLOCATION_FAILED;
    **out = (struct matrix){rows, columns, entries};
    return 0;
}

/* The parameters that follow these say where the arrays are, and their types. */
#define CREATE(name) \
    int name(struct matrix **out, int64_t rows, int64_t columns, int64_t entries) { \
        return create(out, rows, columns, entries); \
    }
CREATE(cusparseCreateCoo)
CREATE(cusparseCreateCsr)
CREATE(cusparseCreateCsc)

int cusparseDestroySpMat(struct matrix *matrix) { return free(matrix), 0; }

size_t null_sparse_entries(const void *matrix) { return ((const struct matrix *)matrix)->entries; }

int cusparseSpMatGetSize(const struct matrix *matrix, int64_t *rows, int64_t *columns,
                         int64_t *entries) {
    *rows = matrix->rows, *columns = matrix->columns, *entries = matrix->entries;
    return 0;
}

/* How many elements a result stores depends on where the operands' lie. None is taken to coincide
 * with another, as long as the result has room. */
static int64_t make_up_entries(const char *call, double terms, int64_t rows, int64_t columns) {
    null_note(NOTE_MADE_UP_SHAPE, call);
    double room = (double)rows * columns;
    return terms < room ? terms : room;
}

/* With elements spread evenly, each of a's meets a row's share of b's. */
static double products(const struct matrix *a, const struct matrix *b) {
    return b->rows ? (double)a->entries * b->entries / b->rows : 0;
}

/* Each phase of a product is called twice: with no buffer for its size, and then to work. */
static int product_phase(const char *call, const struct matrix *a, const struct matrix *b,
                         size_t *size, const void *buffer) {
    size_t entries = a->entries + b->entries + products(a, b);
    if (!buffer) *size = null_workspace(call, 0, SPARSE_ENTRY_BYTES * entries);
    return null_launch();
}

int cusparseSpGEMM_workEstimation(void *handle, int a_operation, int b_operation, void *alpha,
                                  struct matrix *a, struct matrix *b, void *beta, struct matrix *c,
                                  int type, int algorithm, void *state, size_t *size, void *buffer) {
    return product_phase(__func__, a, b, size, buffer);
}

int cusparseSpGEMM_compute(void *handle, int a_operation, int b_operation, void *alpha,
                           struct matrix *a, struct matrix *b, void *beta, struct matrix *c,
                           int type, int algorithm, void *state, size_t *size, void *buffer) {
    c->entries = make_up_entries(__func__, products(a, b), c->rows, c->columns);
    return product_phase(__func__, a, b, size, buffer);
}

/* The sum of two matrices. torch has it write the total to the host. */
int cusparseXcsrgeam2Nnz(void *handle, int rows, int columns, void *a, int a_entries, void *a_rows,
                         void *a_columns, void *b, int b_entries, void *b_rows, void *b_columns,
                         void *c, void *c_rows, int *total, void *workspace) {
    *total = make_up_entries(__func__, (double)a_entries + b_entries, rows, columns);
    return null_launch();
}

/* A triangular matrix is taken to be regular, which -1 says. */
int cusparseXbsrsv2_zeroPivot(void *handle, void *info, int *position) { return *position = -1, 0; }
int cusparseXbsrsm2_zeroPivot(void *handle, void *info, int *position) { return *position = -1, 0; }
