/* Run a model that `glassine build MODEL -o libmodel.so` has compiled, from several threads.
 *
 *     cc run_library.c -I. -L. -lmodel -Wl,-rpath,'$ORIGIN' -pthread -o run_library
 *     ./run_library [SIZE]
 *
 * It works for any model: every dynamic size is SIZE, and inputs of f32 or i64 are all ones, and others zeros.
 */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

#define CALLERS 3

static size_t input_count, output_count;
static glassine_tensor *inputs; /* a run only reads them, so the callers share them */

static size_t element_count(const glassine_tensor *tensor) {
    size_t count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= tensor->shape[axis];
    return count;
}

static void *allocate(size_t count, size_t size) {
    void *zeros = calloc(count + 1, size);
    if (!zeros) perror("calloc"), exit(1);
    return zeros;
}

static glassine_tensor make_input(const glassine_port *port, int64_t size) {
    if (port->has_default) return (glassine_tensor){GLASSINE_DEFAULT, 0, NULL, NULL};
    int64_t *shape = allocate(port->rank, sizeof *shape);
    for (int axis = 0; axis < port->rank; axis++) shape[axis] = port->shape[axis] < 0 ? size : port->shape[axis];
    glassine_tensor tensor = {port->dtype, port->rank, shape, NULL};
    void *data = allocate(element_count(&tensor), port->element_bytes);
    for (size_t i = 0; i < element_count(&tensor); i++) {
        if (port->dtype == GLASSINE_F32) ((float *)data)[i] = 1;
        if (port->dtype == GLASSINE_I64) ((int64_t *)data)[i] = 1;
    }
    tensor.data = data;
    return tensor;
}

static void print_output(const glassine_port *port, const glassine_tensor *tensor) {
    printf("%s [", port->name);
    for (int axis = 0; axis < tensor->rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)tensor->shape[axis]);
    printf("]");
    for (size_t i = 0; tensor->dtype == GLASSINE_F32 && i < element_count(tensor) && i < 4; i++)
        printf(" %g", ((const float *)tensor->data)[i]);
    printf("\n");
}

/* An instance does one run at a time, so each caller has its own. */
static void *caller(void *unused) {
    glassine_options options = {.threads = 2};
    glassine_tensor *outputs = allocate(output_count, sizeof *outputs);
    glassine_error error;
    model_instance *instance;
    if (model_create_instance(&options, &instance, &error)
        || model_run(instance, inputs, input_count, outputs, output_count, &error)) {
        fprintf(stderr, "error %d: %s\n", error.status, error.message);
        exit(1);
    }
    flockfile(stdout);
    printf("on %s:\n", model_target(instance));
    for (size_t i = 0; i < output_count; i++) print_output(model_outputs(NULL) + i, outputs + i);
    funlockfile(stdout);
    model_free_instance(instance); /* and with it the outputs' data */
    free(outputs);
    return unused;
}

int main(int argc, char **argv) {
    int64_t size = argc > 1 ? atoll(argv[1]) : 4;
    const glassine_port *ports = model_inputs(&input_count);
    model_outputs(&output_count);
    inputs = allocate(input_count, sizeof *inputs);
    for (size_t i = 0; i < input_count; i++) inputs[i] = make_input(ports + i, size);

    pthread_t threads[CALLERS];
    int started = 0;
    while (started < CALLERS && !pthread_create(threads + started, NULL, caller, NULL)) started++;
    for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);

    for (size_t i = 0; i < input_count; i++) free((void *)inputs[i].shape), free((void *)inputs[i].data);
    free(inputs);
    return started != CALLERS;
}
