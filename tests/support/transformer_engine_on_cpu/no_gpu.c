/* Answers the calls to CUDA and cuDNN that Transformer Engine makes while it picks an attention kernel.
 *
 * A device's number is its major compute capability, because the library caches what it learns of a device.
 * cuDNN's search for an engine, which needs a real GPU, finds one for every graph.
 */
#include <cuda_runtime_api.h>
#include <cudnn_graph.h>
#include <string.h>

#define SOME_HANDLE ((void *)1)

int current_device;

cudaError_t cudaGetDevice(int *device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
  *count = 16;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  memset(properties, 0, sizeof *properties);
  properties->major = device;
  return cudaSuccess;
}

static int get_current_context(void **context) {
  *context = SOME_HANDLE;
  return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
  *function = get_current_context;
  *result = cudaDriverEntryPointSuccess;
  return strcmp(name, "cuCtxGetCurrent") ? cudaErrorNotSupported : cudaSuccess;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) {
  *handle = SOME_HANDLE;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, void **descriptor) {
  *descriptor = SOME_HANDLE;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(void *descriptor) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendFinalize(void *descriptor) { return CUDNN_STATUS_SUCCESS; }

cudnnStatus_t cudnnBackendSetAttribute(void *descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count, const void *values) {
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(void *descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t room, int64_t *count,
                                       void *value) {
  int64_t number = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT ? 100 : 0;
  if (count) *count = name == CUDNN_ATTR_ENGINEHEUR_RESULTS;
  if (value && type == CUDNN_TYPE_INT64) *(int64_t *)value = number;
  if (value && type == CUDNN_TYPE_INT32) *(int32_t *)value = number;
  return CUDNN_STATUS_SUCCESS;
}
