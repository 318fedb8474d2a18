# shellcheck shell=bash disable=SC2154 # `run` sets the variables.
# What the bundle's `run` does, in the order of run_steps.

two_hosts=(bin/pardev_run -n 2 ./as_host)
four_hosts=(bin/pardev_run -n 4 ./as_host)
hosts_test=tests/nccl_hosts_test

# Whether an expression in awk's syntax holds, and its value.
holds() { awk "BEGIN { exit !($1) }"; }
value() { awk "BEGIN { printf \"%.2f\", $1 }"; }

median() { sort -g | awk '{ v[NR] = $1 } END { print v[int((NR + 1) / 2)] }'; }

# A field's values in the log of pardev_train.
field() { grep -o "\"$1\":[^,}]*" "$log" | cut -d: -f2; }

# A time in the log of pardev_gpu_bench.
micros() { awk -v name="$1" '$1 == name { print $3 }' "$log"; }

# Usage: target CONDITION DETAIL
target() {
  if holds "$1"; then verdict MET "$2"; else verdict MISSED "$2"; fi
}

needs_torch() {
  [[ -n $torch ]] || verdict SKIPPED "needs python3 with PyTorch"
  [[ -n $torch ]]
}

# Usage: train DEVICES [LAUNCHER...]
train() { attempt 100 "${@:2}" bin/pardev_train --data data --json --devices "$1"; }

# A layout must learn what one CPU does. Takes the arguments of `train`.
check_training() {
  local expected loss accuracy
  train cpu:0 && expected=$(field loss | head -n 1) && train "$@" || return
  loss=$(field loss | head -n 1)
  accuracy=$(field accuracy | tail -n 1)
  local detail="first loss $loss against $expected on a CPU, last accuracy $accuracy"
  if holds "($loss - $expected)^2 < 0.01^2 && $accuracy > 0.75"; then
    verdict PASSED "$detail"
  else
    fail "$detail"
  fi
}

# Usage: check_perf DEVICES BACKEND [LAUNCHER...]
# pardev_perf fails on a wrong value.
check_perf() {
  local collective
  for collective in all_reduce reduce_scatter all_gather alltoall sendrecv; do
    attempt 60 "${@:3}" bin/pardev_perf $collective --devices "$1" --backend "$2" \
      -b 1K -e 64M -f 256 -n 2 -d bfloat16 || return
  done
  verdict PASSED "5 collectives, 1 KiB to 64 MiB"
}

# Usage: check_python PROBE SCRIPT [PYTHON_ARGUMENT...]
# With the bundle's package, or else one that is installed, if PROBE runs there.
check_python() {
  local path
  needs_torch || return
  for path in "$here/python" ""; do
    PYTHONPATH=$path timeout 60 python3 -B -c "$1" >>"$files.log" 2>&1 || continue
    PYTHONPATH=$path attempt 120 python3 -B "${@:3}" "$2" &&
      verdict PASSED "$(grep '^checked ' "$log")"
    return
  done
  verdict SKIPPED "$(grep -m 1 Error: "$files.log")"
}

check_killed_peer() {
  EXPECT_KILL=1 attempt 60 "${two_hosts[@]}" $hosts_test --gtest_filter='*AKilledPeer*' \
    --gtest_also_run_disabled_tests && verdict PASSED ""
}

# Usage: sanitize TOOL PROGRAM FILTER [RANKS LAUNCHER...]
# Tests provoke CUDA errors on purpose, so only faults in kernels count.
sanitize() {
  if ! command -v compute-sanitizer >/dev/null; then
    verdict SKIPPED "needs compute-sanitizer"
    return
  fi
  PATIENCE=100 tests 150 "$3" "${4:-1}" "${@:5}" compute-sanitizer --tool "$1" \
    --error-exitcode 9 --report-api-errors no "tests/$2"
}

measure_repeated_gpu() {
  attempt 30 bin/pardev_gpu_bench repeated $((128 << 20)) 20 || return
  local ratio
  ratio="$(micros two_copies) / $(micros pardev_all_reduce)"
  target "$ratio >= 0.8" "$(value "$ratio")x ($ratio us)"
}

# Takes a launcher, if any.
measure_nccl() {
  attempt 60 "$@" bin/pardev_gpu_bench nccl 1024 40 || return
  local added
  added="$(micros pardev_all_reduce) - $(micros nccl_all_reduce)"
  target "$added < 5" "$(value "$added") us ($added); bare, after a barrier: \
$(micros nccl_after_barrier), with a signal: $(micros nccl_with_signal)"
}

measure_training() {
  local ours=() theirs=() ratio
  needs_torch || return
  while ((${#theirs[@]} < 3)); do
    train gpu:0 || return
    ours+=("$(field samples_per_second | median)")
    attempt 40 python3 -B peers/torch_gpu_peer.py data || return
    theirs+=("$(awk '$1 == "torch_gpu" { print $3 }' "$log")")
  done
  ratio="$(printf '%.0f\n' "${ours[@]}" | median) / $(printf '%s\n' "${theirs[@]}" | median)"
  target "$ratio >= 2" "$(value "$ratio")x ($ratio samples/s)"
}

run_steps() {
  local program devices
  for program in tests/*_on_gpu; do
    start "${program#tests/}" tests 150 '*' 1 "$program"
  done
  for devices in gpu:0 gpu:0,gpu:0 cpu:0,gpu:0; do
    start "train $devices" check_training $devices
  done
  start "perf gpu:0,gpu:0" check_perf gpu:0,gpu:0 cuda
  if ((gpus > 1)); then
    devices=$(seq -s , -f gpu:%g 0 $((gpus - 1)))
    start "train all GPUs" check_training "$devices"
    start "perf all GPUs" check_perf "$devices" nccl
  fi
  start "python arrays" check_python 'import pardev' dlpack_on_gpu.py
  start "python torch.distributed" check_python \
    'import pardev.torch._link; pardev.torch.replace_gloo()' torch_on_gpu.py \
    -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1
  wait

  # Kernels that wait for another process's take whole time slices of the GPU.
  start "2 hosts: failures" tests 100 'NcclHostsTest.*' 2 "${two_hosts[@]}" $hosts_test
  start "2 hosts: a killed peer" check_killed_peer
  start "2 hosts: train" check_training gpu:0 "${two_hosts[@]}"
  start "2 hosts: perf" check_perf gpu:0 nccl "${two_hosts[@]}"
  wait
  start "2 hosts: conformance" tests 120 'NcclHosts/*' 2 "${two_hosts[@]}" $hosts_test
  wait
  start "4 hosts: values" tests 40 '*ValueTest*' 4 "${four_hosts[@]}" $hosts_test
  wait

  # Timings have the machine to themselves.
  start "target: 0.8x a copy" measure_repeated_gpu && wait
  start "target: 5 us over NCCL, 2 hosts" measure_nccl "${two_hosts[@]}" && wait
  ((gpus < 2)) || { start "target: 5 us over NCCL, 1 process" measure_nccl && wait; }
  start "target: 2x PyTorch" measure_training && wait

  # Tests that fork, take gigabytes or race a deadline are left to the plain runs.
  start "memcheck layer" sanitize memcheck cuda_layer_test_on_gpu '-*Fork*'
  start "memcheck ops" sanitize memcheck eager_gpu_test_on_gpu 'GpuOpsTest.*'
  start "memcheck training" sanitize memcheck training_gpu_test_on_gpu \
    '*KernelsGiveTheResultsOfTheCpus'
  start "memcheck collectives" sanitize memcheck cuda_backend_test_on_gpu \
    'CudaReduceTest.*:*ValueTest.*-*Int32Counts*'
  start "memcheck 2 hosts" sanitize memcheck nccl_hosts_test '*NcclReduces*:*AMismatch*' 2 \
    "${two_hosts[@]}"
  start "racecheck layer" sanitize racecheck cuda_layer_test_on_gpu 'CudaKernels.*'
  wait
}
