// Every op that training/ runs or differentiates. It links no host, so it asks
// an Executor for them by name.

#ifndef PARDEV_TRAINING_OP_NAMES_H_
#define PARDEV_TRAINING_OP_NAMES_H_

namespace pardev::internal::op_names {

inline constexpr char kAdd[] = "Add";
inline constexpr char kAlias[] = "Alias";
inline constexpr char kAssignAddVariableOp[] = "AssignAddVariableOp";
inline constexpr char kAssignVariableOp[] = "AssignVariableOp";
inline constexpr char kCast[] = "Cast";
inline constexpr char kCollectiveReduce[] = "CollectiveReduce";
inline constexpr char kDiv[] = "Div";
inline constexpr char kExp[] = "Exp";
inline constexpr char kFill[] = "Fill";
inline constexpr char kGather[] = "Gather";
inline constexpr char kGatherGrad[] = "GatherGrad";
inline constexpr char kIdentity[] = "Identity";
inline constexpr char kLog[] = "Log";
inline constexpr char kMatMul[] = "MatMul";
inline constexpr char kMean[] = "Mean";
inline constexpr char kMeanGrad[] = "MeanGrad";
inline constexpr char kMul[] = "Mul";
inline constexpr char kNeg[] = "Neg";
inline constexpr char kOnesLike[] = "OnesLike";
inline constexpr char kRandomUniform[] = "RandomUniform";
inline constexpr char kReadVariableOp[] = "ReadVariableOp";
inline constexpr char kRelu[] = "Relu";
inline constexpr char kReluGrad[] = "ReluGrad";
inline constexpr char kReshape[] = "Reshape";
inline constexpr char kReshapeLike[] = "ReshapeLike";
inline constexpr char kSize[] = "Size";
inline constexpr char kSparseSoftmaxCrossEntropy[] =
    "SparseSoftmaxCrossEntropy";
inline constexpr char kSqrt[] = "Sqrt";
inline constexpr char kSquare[] = "Square";
inline constexpr char kSub[] = "Sub";
inline constexpr char kSum[] = "Sum";
inline constexpr char kSumGrad[] = "SumGrad";
inline constexpr char kSumLike[] = "SumLike";
inline constexpr char kTanh[] = "Tanh";
inline constexpr char kVarHandleOp[] = "VarHandleOp";
inline constexpr char kZerosLike[] = "ZerosLike";

// Not public. hosts/eager/training/ops.h describes them.
inline constexpr char kAssign[] = "pardev.Assign";
inline constexpr char kCopy[] = "pardev.Copy";
inline constexpr char kDropout[] = "pardev.Dropout";
inline constexpr char kEmpty[] = "pardev.Empty";
inline constexpr char kFillBeside[] = "pardev.FillBeside";
inline constexpr char kFingerprint[] = "pardev.Fingerprint";
inline constexpr char kMoments[] = "pardev.Moments";
inline constexpr char kPlan[] = "pardev.Plan";
inline constexpr char kSlice[] = "pardev.Slice";
inline constexpr char kStandardize[] = "pardev.Standardize";
inline constexpr char kStandardizeGrad[] = "pardev.StandardizeGrad";
inline constexpr char kStatistics[] = "pardev.Statistics";
inline constexpr char kSumOfSquares[] = "pardev.SumOfSquares";
inline constexpr char kUpdate[] = "pardev.Update";
inline constexpr char kUpdated[] = "pardev.Updated";
inline constexpr char kWrite[] = "pardev.Write";

}  // namespace pardev::internal::op_names

#endif  // PARDEV_TRAINING_OP_NAMES_H_
