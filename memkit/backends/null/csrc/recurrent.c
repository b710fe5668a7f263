/* The sizes that torch asks of cuDNN for RNN, GRU and LSTM. cuDNN's descriptors work without a
 * device, but these queries do not. The weights' sizes follow from the network's shape. */
#include "real_cudnn.h"

enum { ALIGNMENT = 256 };

struct network {
    cudnnRNNMode_t cell;
    cudnnDataType_t type;
    int inputs, hidden, outputs; /* fewer outputs than hidden units if there is a projection */
    int layers, directions, gates;
    size_t width; /* of an element */
};

static cudnnStatus_t read_network(cudnnRNNDescriptor_t rnn, struct network *n) {
    cudnnDirectionMode_t direction;
    cudnnStatus_t error = REAL(cudnnGetRNNDescriptor_v8)(
        rnn, NULL, &n->cell, NULL, &direction, NULL, &n->type, NULL, NULL, &n->inputs, &n->hidden,
        &n->outputs, &n->layers, NULL, NULL);
    if (error) return error;
    n->directions = direction == CUDNN_BIDIRECTIONAL ? 2 : 1;
    n->gates = n->cell == CUDNN_LSTM ? 4 : n->cell == CUDNN_GRU ? 3 : 1;
    n->width = n->type == CUDNN_DATA_DOUBLE ? 8 : n->type == CUDNN_DATA_FLOAT ? 4 : 2;
    return CUDNN_STATUS_SUCCESS;
}

struct matrix { int rows, columns; };

/* cuDNN counts each direction as a layer. A layer's matrices are one for each gate's input, one
 * for each gate's state, and the projection, which may be empty. */
static struct matrix matrix_of(const struct network *n, int layer, int index) {
    int inputs = layer < n->directions ? n->inputs : n->outputs * n->directions;
    if (index < n->gates) return (struct matrix){n->hidden, inputs};
    if (index < 2 * n->gates) return (struct matrix){n->hidden, n->outputs};
    return (struct matrix){n->outputs, n->outputs < n->hidden ? n->hidden : 0};
}

/* All matrices come first in the weights' buffer. These two offsets are in bytes. */
static size_t matrix_offset(const struct network *n, int layer, int index) {
    int per_layer = 2 * n->gates + 1;
    size_t elements = 0;
    for (int i = 0; i < layer * per_layer + index; i++) {
        struct matrix earlier = matrix_of(n, i / per_layer, i % per_layer);
        elements += (size_t)earlier.rows * earlier.columns;
    }
    return elements * n->width;
}

/* Each matrix but the projection has a bias. torch always asks for them, even if it has none. */
static size_t bias_offset(const struct network *n, int layer, int index) {
    size_t earlier = layer * 2 * n->gates + index;
    return matrix_offset(n, n->layers * n->directions, 0) + earlier * n->hidden * n->width;
}

static cudnnStatus_t describe(cudnnTensorDescriptor_t out, cudnnDataType_t type, struct matrix m) {
    if (!out) return CUDNN_STATUS_SUCCESS;
    int sizes[] = {1, m.rows, m.columns}, strides[] = {m.rows * m.columns, m.columns, 1};
    return REAL(cudnnSetTensorNdDescriptor)(out, type, 3, sizes, strides);
}

cudnnStatus_t cudnnGetRNNWeightSpaceSize(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                         size_t *out) {
    struct network n;
    cudnnStatus_t error = read_network(rnn, &n);
    if (!error) *out = bias_offset(&n, n.layers * n.directions, 0);
    return error;
}

cudnnStatus_t cudnnGetRNNWeightParams(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn, int32_t layer,
                                      size_t size, const void *buffer, int32_t index,
                                      cudnnTensorDescriptor_t weights, void **weights_at,
                                      cudnnTensorDescriptor_t bias, void **bias_at) {
    struct network n;
    cudnnStatus_t error = read_network(rnn, &n);
    if (error) return error;
    bool has_bias = index < 2 * n.gates;
    if (weights_at) *weights_at = (char *)buffer + matrix_offset(&n, layer, index);
    if (bias_at) *bias_at = has_bias ? (char *)buffer + bias_offset(&n, layer, index) : NULL;
    error = describe(weights, n.type, matrix_of(&n, layer, index));
    return error || !has_bias ? error : describe(bias, n.type, (struct matrix){n.hidden, 1});
}

/* All that matters of a batch is how many steps its sequences have together. */
struct cudnnRNNDataStruct { size_t steps; };

cudnnStatus_t cudnnCreateRNNDataDescriptor(cudnnRNNDataDescriptor_t *out) {
    *out = calloc(1, sizeof **out);
    return *out ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED;
}

cudnnStatus_t cudnnDestroyRNNDataDescriptor(cudnnRNNDataDescriptor_t data) {
    return free(data), CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnSetRNNDataDescriptor(cudnnRNNDataDescriptor_t data, cudnnDataType_t type,
                                        cudnnRNNDataLayout_t layout, int longest, int sequences,
                                        int features, const int lengths[], void *padding) {
    data->steps = 0;
    for (int i = 0; i < sequences; i++) data->steps += lengths[i];
    return CUDNN_STATUS_SUCCESS;
}

/* The reserve is what forward keeps for backward: some values for each unit and step of a layer,
 * less the last layer's output, which is a tensor of torch's. The scratch space depends on the
 * kernel that cuDNN picks. Both were read on an H100: see tests/data/h100/single-calls.json. */
cudnnStatus_t cudnnGetRNNTempSpaceSizes(cudnnHandle_t handle, cudnnRNNDescriptor_t rnn,
                                        cudnnForwardMode_t mode, cudnnRNNDataDescriptor_t data,
                                        size_t *scratch, size_t *reserve) {
    struct network n;
    cudnnStatus_t error = read_network(rnn, &n);
    if (error) return error;
    size_t value = data->steps * n.hidden * n.directions * n.width;
    size_t kept = (n.cell == CUDNN_LSTM ? 6 : n.cell == CUDNN_GRU ? 7 : 2) * n.layers - 1;
    if (reserve) *reserve = mode == CUDNN_FWD_MODE_TRAINING ? kept * value + ALIGNMENT : 0;
    /* Each layer has a workspace for cuBLAS. Besides, a call holds gates, and may copy weights. */
    size_t for_cublas = (size_t)n.layers * n.directions << 23;
    size_t weights = bias_offset(&n, n.layers * n.directions, 0);
    size_t counted = null_workspace(__func__, for_cublas + n.gates * value,
                                    2 * for_cublas + (2 * kept + 9) * value + 4 * weights);
    if (scratch) *scratch = counted;
    return CUDNN_STATUS_SUCCESS;
}
