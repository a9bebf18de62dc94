/* The interface of a model that glassine compiled.
 *
@PORTS@
 */
#ifndef GLASSINE_MODEL_@NAME@_H
#define GLASSINE_MODEL_@NAME@_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

@TYPES@
#ifndef GLASSINE_API
#define GLASSINE_API
#endif

/* The threads and the memory for one run at a time. All instances share the weights. */
typedef struct @NAME@_instance @NAME@_instance;

/* Return the ports in the model's order, and set `count`. They last as long as the library is loaded. */
GLASSINE_API const glassine_port *@NAME@_inputs(size_t *count);
GLASSINE_API const glassine_port *@NAME@_outputs(size_t *count);

/* Make an instance and start its threads. Here and below, `options` and `error` may be NULL. */
GLASSINE_API glassine_status @NAME@_create_instance(
    const glassine_options *options, @NAME@_instance **instance, glassine_error *error);

/* End the threads of an instance that is not running, and free its memory. NULL is allowed. */
GLASSINE_API void @NAME@_free_instance(@NAME@_instance *instance);

/* Return the name of the target whose code the instance runs, such as "avx2". */
GLASSINE_API const char *@NAME@_target(const @NAME@_instance *instance);

/* Run on one tensor for each input port, and fill in one for each output port.
 *
 * The outputs' shapes and data belong to the instance, and last until it runs again or is freed. They may be given as
 * inputs of that next run. An instance can go on after any error.
 */
GLASSINE_API glassine_status @NAME@_run(
    @NAME@_instance *instance, const glassine_tensor *inputs, size_t input_count, glassine_tensor *outputs,
    size_t output_count, glassine_error *error);

#ifdef __cplusplus
}
#endif

#endif
