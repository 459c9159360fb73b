functions {
  vector rhs(real t, vector y, real ka, real ke) {
    return [-ka * y[1], ka * y[1] - ke * y[2]]';
  }
}
data {
  int subjects;
  int visits;
  vector[subjects] dose;
  array[subjects, visits] real time; // Each subject's first visit is at time 0.
  array[subjects] vector[visits] conc;
}
parameters {
  vector[3] mu; // log ka, log CL, log V
  vector<lower=0>[3] omega;
  real<lower=0> sigma;
  array[subjects] vector[3] eta;
}
model {
  mu ~ normal([0, -3, -1], 1);
  omega ~ normal(0, 1);
  sigma ~ normal(0, 1);
  for (i in 1:subjects) {
    vector[3] p = exp(mu + omega .* eta[i]);
    array[visits - 1] vector[2] amounts = ode_rk45(rhs, [dose[i], 0]', 0, time[i, 2:], p[1], p[2] / p[3]);
    eta[i] ~ std_normal();
    conc[i] ~ normal(append_row(0, to_vector(amounts[:, 2]) / p[3]), sigma);
  }
}
