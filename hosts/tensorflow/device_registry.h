#ifndef PARDEV_HOSTS_TENSORFLOW_DEVICE_REGISTRY_H_
#define PARDEV_HOSTS_TENSORFLOW_DEVICE_REGISTRY_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "hosts/tensorflow/c_api.h"
#include "pardev/parallel_device/parallel_device.h"

namespace pardev::internal::tf {

// The devices registered so far, which may be the components of later ones.
// Thread-safe.
class DeviceRegistry {
 public:
  static DeviceRegistry& Get() {
    static auto* const registry = new DeviceRegistry;
    return *registry;
  }

  void Add(TFE_Context* context, const std::shared_ptr<ParallelDevice>& added) {
    const std::scoped_lock lock(mutex_);
    devices_.emplace(std::pair(context, added->name()), added);
  }

  void Remove(TFE_Context* context,
              const std::shared_ptr<ParallelDevice>& old) {
    const std::scoped_lock lock(mutex_);
    const auto found = devices_.find({context, old->name()});
    if (found != devices_.end() && found->second == old) devices_.erase(found);
  }

  // Null if there is none.
  std::shared_ptr<ParallelDevice> Find(TFE_Context* context,
                                       const std::string& name) {
    const std::scoped_lock lock(mutex_);
    const auto found = devices_.find({context, name});
    return found == devices_.end() ? nullptr : found->second;
  }

 private:
  std::mutex mutex_;
  std::map<std::pair<TFE_Context*, std::string>,
           std::shared_ptr<ParallelDevice>>
      devices_;
};

}  // namespace pardev::internal::tf

#endif  // PARDEV_HOSTS_TENSORFLOW_DEVICE_REGISTRY_H_
