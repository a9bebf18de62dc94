/* Make, run and free 1,000 instances of each of two libraries, and print how the heap and the threads have grown. */
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "model.h"
#include "my-varied.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations" /* mallinfo2 needs a later glibc */

static long heap(void) {
    struct mallinfo used = mallinfo();
    return (long)used.uordblks + used.hblkhd;
}

static int threads(void) {
    char line[256];
    int count = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "Threads: %d", &count);
    fclose(status);
    return count;
}

static void use_instances(int count) {
    static float x[64 * 16];
    int64_t wide[] = {64, 16}, narrow[] = {64, 4}, one = 1, index = 0;
    glassine_tensor input = {GLASSINE_F32, 2, wide, x}, outputs[8];
    glassine_options options = {.threads = 2};
    while (count--) {
        glassine_tensor inputs[5] = {
            {GLASSINE_F32, 2, narrow, x}, {GLASSINE_F32, 2, narrow, x},
            {GLASSINE_I64, 1, &one, &index}, {GLASSINE_I64, 0, NULL, &one},
        };
        model_instance *first;
        my_varied_instance *second;
        if (model_create_instance(&options, &first, NULL) || model_run(first, &input, 1, outputs, 1, NULL)) exit(1);
        if (my_varied_create_instance(&options, &second, NULL)) exit(2);
        if (my_varied_run(second, inputs, 5, outputs, 8, NULL)) exit(3);
        inputs[0] = outputs[0], inputs[2].data = wide; /* an input to copy, and an index that is out of range */
        if (my_varied_run(second, inputs, 5, outputs, 8, NULL) != GLASSINE_ERROR_RUN) exit(4);
        model_free_instance(first);
        my_varied_free_instance(second);
    }
}

int main(void) {
    int threads_before = threads();
    use_instances(100);
    long before = heap();
    use_instances(1000);
    long after = heap();
    for (int i = 0; i < 1000 && threads() > threads_before; i++) usleep(1000); /* a joined thread is listed a while */
    printf("%ld %d\n", after - before, threads() - threads_before);
}
