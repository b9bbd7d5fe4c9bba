/* ci/sanitize loads this into a worker, to show that a sanitizer's report from there is seen. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

__attribute__((constructor)) static void offend(void) {
  const char* offence = getenv("OFFENCE");
  volatile int number = INT_MAX;
  volatile size_t size = 8;
  volatile char* bytes = malloc(size);
  if (offence == NULL || bytes == NULL) abort();
  if (strcmp(offence, "heap-buffer-overflow") == 0) bytes[size] = 0;
  if (strcmp(offence, "signed integer overflow") == 0) number = number + 1;
  /* Many, since a stale copy of a pointer hides its block. */
  for (int i = 0; i < 100 && strcmp(offence, "leak") == 0; ++i) bytes = malloc(size);
  free((void*)bytes);
}
