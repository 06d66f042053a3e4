; How many cores a container's quota allows an exported library, as in `runtime/threads.py`.

@reading = private constant [3 x i8] c"re\00"
@membership = private constant [18 x i8] c"/proc/self/cgroup\00"
@own.line = private constant [14 x i8] c" 0::%4095[^\0A]\00"
@other.line = private constant [7 x i8] c"%*[^\0A]\00"
@group.file = private constant [20 x i8] c"/sys/fs/cgroup%s/%s\00"
@two.numbers = private constant [8 x i8] c"%ld %ld\00"
@v2.both = private constant [8 x i8] c"cpu.max\00"
@v1.quota = private constant [21 x i8] c"cpu/cpu.cfs_quota_us\00"
@v1.period = private constant [22 x i8] c"cpu/cpu.cfs_period_us\00"

declare ptr @fopen(ptr, ptr)
declare signext i32 @fscanf(ptr, ptr, ...)
declare signext i32 @fclose(ptr)
declare signext i32 @snprintf(ptr, i64, ptr, ...)
declare ptr @strrchr(ptr, i32 signext)

; `cores`, or less if this process's own group or one above it says so.
define internal i64 @within_quotas(i64 %cores) {
entry:
  %group = alloca [4096 x i8]
  call void @own_group(ptr %group)
  br label %limit
limit:
  %before = phi i64 [%cores, %entry], [%after, %parent]
  %quota = call i64 @quota(ptr %group)
  %after = call i64 @llvm.umin(i64 %before, i64 %quota)
  %slash = call ptr @strrchr(ptr %group, i32 47)
  %root = icmp eq ptr %slash, null
  br i1 %root, label %done, label %parent
parent:
  store i8 0, ptr %slash
  br label %limit
done:
  ret i64 %after
}

; Write the path of this process's group, which is empty if it has none.
define internal void @own_group(ptr %group) {
entry:
  store i8 0, ptr %group
  %file = call ptr @fopen(ptr @membership, ptr @reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %match
match:
  %matched = call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @own.line, ptr %group)
  %other = icmp eq i32 %matched, 0
  br i1 %other, label %skip, label %close
skip:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @other.line)
  br label %match
close:
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}

; The cores of one group, rounded up, or the greatest number if it sets no quota.
define internal i64 @quota(ptr %group) {
  %quota.at = alloca i64
  %period.at = alloca i64
  store i64 0, ptr %quota.at
  store i64 0, ptr %period.at
  call void @read_numbers(ptr %group, ptr @v2.both, ptr %quota.at, ptr %period.at)
  call void @read_numbers(ptr %group, ptr @v1.quota, ptr %quota.at, ptr %quota.at)
  call void @read_numbers(ptr %group, ptr @v1.period, ptr %period.at, ptr %period.at)
  %quota = load i64, ptr %quota.at
  %period = load i64, ptr %period.at
  %least = call i64 @llvm.smin(i64 %quota, i64 %period)
  %set = icmp sgt i64 %least, 0
  %divisor = select i1 %set, i64 %period, i64 1
  %short = sub i64 %quota, 1
  %whole = udiv i64 %short, %divisor
  %cores = add i64 %whole, 1
  %result = select i1 %set, i64 %cores, i64 -1
  ret i64 %result
}

; Read up to two numbers from a file of a group. Those that it lacks are left as they were.
define internal void @read_numbers(ptr %group, ptr %name, ptr %first, ptr %second) {
entry:
  %path = alloca [4096 x i8]
  call i32 (ptr, i64, ptr, ...) @snprintf(ptr %path, i64 4096, ptr @group.file, ptr %group, ptr %name)
  %file = call ptr @fopen(ptr %path, ptr @reading)
  %absent = icmp eq ptr %file, null
  br i1 %absent, label %done, label %read
read:
  call i32 (ptr, ptr, ...) @fscanf(ptr %file, ptr @two.numbers, ptr %first, ptr %second)
  call i32 @fclose(ptr %file)
  br label %done
done:
  ret void
}
