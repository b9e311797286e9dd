# The IAM roles that aws.yaml names, as a CloudFormation template. That file's header has the command.
# Ray's default role has full access to EC2 and S3, but cannot give the learner's node a role.
AWSTemplateFormatVersion: "2010-09-09"
Parameters:
  Bucket: {Type: String, Description: The existing bucket that holds runs and datasets}

Resources:
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: write-runs
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
              - Effect: Allow
                Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject", "s3:AbortMultipartUpload"]
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:Describe*", "ec2:RunInstances"]
                Resource: "*"
              - Effect: Allow
                Action: ec2:CreateTags
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": covey}}
              - Effect: Allow  # to resolve the ImageId
                Action: ssm:GetParameters
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:ssm:*::parameter/aws/service/deeplearning/*"}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {"Fn::GetAtt": [LearnerRole, Arn]}
              - Effect: Allow  # for an account's first spot instance
                Action: iam:CreateServiceLinkedRole
                Resource: "*"
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: covey-head, Roles: [{Ref: HeadRole}]}

  LearnerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}]
      Policies:
        - PolicyName: read-data
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: s3:ListBucket
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}"}
              - Effect: Allow
                Action: s3:GetObject
                Resource: {"Fn::Sub": "arn:${AWS::Partition}:s3:::${Bucket}/*"}
  LearnerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: covey-learner, Roles: [{Ref: LearnerRole}]}
