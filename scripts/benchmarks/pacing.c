// Holds back the end of every ggml graph until a slower device would have finished it. pacing.py builds and preloads it.
//
// The CPU still computes the graph, so the results are real. The rest of the time is slept, which leaves the core to
// other workers. Only matrix products take time on that device: each is bound by its weights or by its arithmetic.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "ggml-backend.h"

static struct {
    __typeof__(ggml_backend_graph_compute_async) *compute;
    __typeof__(ggml_graph_n_nodes) *node_count;
    __typeof__(ggml_graph_node) *node;
    __typeof__(ggml_nbytes) *bytes;
    __typeof__(ggml_nelements) *elements;
} ggml;

static double bytes_per_s, operations_per_s;

static void *required(void *value, const char *name) {
    if (!value) {
        fprintf(stderr, "A paced worker can't find %s.\n", name);
        abort();
    }
    return value;
}

// Python loads ggml privately, so its functions can be reached only through a library that uses them.
static void set_up(void *caller) {
    Dl_info found;
    void *library = required(dladdr(caller, &found) ? dlopen(found.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL, "ggml");
#define FUNCTION(name) required(dlsym(library, name), name)
#define SETTING(name) strtod(required(getenv(name), name), NULL)
    bytes_per_s = SETTING("PACE_BYTES_PER_S");
    operations_per_s = SETTING("PACE_OPERATIONS_PER_S");
    ggml.node_count = FUNCTION("ggml_graph_n_nodes");
    ggml.node = FUNCTION("ggml_graph_node");
    ggml.bytes = FUNCTION("ggml_nbytes");
    ggml.elements = FUNCTION("ggml_nelements");
    ggml.compute = FUNCTION("ggml_backend_graph_compute_async");
}

// Returns the share of a product's weights that is read. Each token picks its experts as if at random.
static double share_read(const struct ggml_tensor *product) {
    if (product->op == GGML_OP_MUL_MAT) return 1;
    double experts = product->src[0]->ne[2], picked = product->ne[1], tokens = product->ne[2];
    return 1 - pow((experts - picked) / experts, tokens);
}

static double seconds_for(const struct ggml_tensor *node) {
    if (node->op != GGML_OP_MUL_MAT && node->op != GGML_OP_MUL_MAT_ID) return 0;
    const struct ggml_tensor *weights = node->src[0];
    double operations = 2.0 * weights->ne[0] * ggml.elements(node);
    if (!operations) return 0;  // as in the output layer, for a piece of a prompt that needs no logits
    return fmax(share_read(node) * ggml.bytes(weights) / bytes_per_s, operations / operations_per_s);
}

enum ggml_status ggml_backend_graph_compute_async(ggml_backend_t backend, struct ggml_cgraph *graph) {
    if (!ggml.compute) set_up(__builtin_return_address(0));
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    double ends_at = now.tv_sec + now.tv_nsec / 1e9;
    for (int index = 0; index < ggml.node_count(graph); index++) ends_at += seconds_for(ggml.node(graph, index));

    enum ggml_status status = ggml.compute(backend, graph);

    struct timespec end = {.tv_sec = (time_t)ends_at, .tv_nsec = (long)(fmod(ends_at, 1) * 1e9)};
    while (clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &end, NULL) == EINTR) continue;
    return status;
}
